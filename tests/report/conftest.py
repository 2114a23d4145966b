import pytest


@pytest.fixture
def undrawn(monkeypatch):
    """Figures are built but not rendered, which is most of a report's time. Gives them by name."""
    figures = {}

    def keep(figure, path, **options):
        figures[path.stem] = figure
        path.touch()

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", keep)
    return figures
