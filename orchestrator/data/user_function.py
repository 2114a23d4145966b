"""The user's own preprocessing, named as `file.py:function`."""

import hashlib
import sys
import traceback
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import numpy as np

from orchestrator.errors import UserError, did_you_mean
from orchestrator.study.code import CodeRef

CONTRACT = "It must take an RGB uint8 array and return a uint8 array of the same height and width."


def user_function(name: str) -> Callable[[np.ndarray], np.ndarray]:
    """The named function as the file has it now, given a copy of each image and with its results checked."""
    path, function_name, source = _read(name)
    members = vars(_run(path, source))
    if not callable(function := members.get(function_name)):
        offered = [key for key, value in members.items() if callable(value)]
        hint = did_you_mean(function_name, offered) if offered else f"Define it there. {CONTRACT}"
        raise UserError(f"preprocess: {path} has no function '{function_name}'. {hint}")
    return partial(_apply, function, name, path)


def user_function_key(name: str) -> str:
    """The file's content and the function's name. The file is not run."""
    _, function_name, source = _read(name)
    return f"{function_name}-{_digest(source)}"


def _read(name: str) -> tuple[str, str, bytes]:
    if not (ref := CodeRef.parse(name)) or not ref.function.isidentifier():
        raise UserError(f"preprocess: '{name}' does not end in a function's name. Write file.py:function.")
    try:
        return str(ref.file), ref.function, ref.file.read_bytes()
    except OSError as error:
        raise UserError(f"preprocess: cannot read {ref.file} ({error.strerror}). Correct the path.") from None


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


@cache
def _run(path: str, source: bytes) -> ModuleType:
    """An import would write __pycache__ beside the file, and miss an edit made within the same second."""
    module = ModuleType(f"user_preprocess_{_digest(source)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Dataclasses look their module up there.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        remedy = "Correct the file; it can import installed packages, but not the files beside it."
        raise UserError(f"preprocess: cannot load {path}: {_describe(error, path)}. {remedy}") from error
    return module


def _apply(function: Callable[[np.ndarray], object], name: str, path: str, image: np.ndarray) -> np.ndarray:
    try:
        result = function(image.copy())
    except (Exception, SystemExit) as error:
        raise UserError(f"preprocess: {name} raised {_describe(error, path)}. {CONTRACT}") from error
    if not isinstance(result, np.ndarray):
        raise UserError(f"preprocess: {name} returned {type(result).__name__}, not an array. {CONTRACT}")
    if result.dtype != np.uint8:
        remedy = "Scale the values to 0–255 and end with .astype('uint8')."
        raise UserError(f"preprocess: {name} returned {result.dtype} values, not uint8. {remedy}")
    if result.shape not in (image.shape, image.shape[:2]):
        remedy = f"Return shape {image.shape}, or {image.shape[:2]} for a grey image."
        raise UserError(f"preprocess: {name} returned shape {result.shape}. {remedy}")
    return np.dstack([result] * 3) if result.ndim == 2 else np.ascontiguousarray(result)


def _describe(error: BaseException, path: str) -> str:
    """The error, and the last line of the user's file that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    place = f" (line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {str(error).strip()}{place}"
