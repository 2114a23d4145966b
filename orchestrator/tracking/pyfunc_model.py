"""The script that MLflow stores with a logged model, and runs to load it. Nothing imports it."""

import os
import sys

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

TRUST = "ORCHESTRATE_TRUST_CODE"


class LeafClassifier(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        sys.path.append(context.artifacts["package"])  # Last, so that an installed orchestrate is preferred.
        from orchestrator.errors import UserError
        from orchestrator.inference.model import load_model
        from orchestrator.inference.saved import UntrustedCode

        try:
            self.model = load_model(context.artifacts["model"], trust_code=os.environ.get(TRUST) == "1")
        except UntrustedCode:
            raise UserError(
                f"This model runs its own Python file, in {context.artifacts['model']}. "
                f"Read it, and if you trust it, set {TRUST}=1."
            ) from None

    def predict(
        self, context: PythonModelContext, model_input: pd.DataFrame, params: None = None
    ) -> pd.DataFrame:
        # `bytes` refuses text, so that no request can have the server open a path.
        found = self.model.predict([bytes(image) for image in model_input["image"]])
        found["familiar"] = found["familiar"].mask(found["error"] != "", False)
        return found.drop(columns="path").fillna({"label": "", "confidence": 0.0})


set_model(LeafClassifier())
