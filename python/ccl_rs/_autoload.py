"""What PyTorch calls at the end of `import torch`. It must not import torch at the top, and stays light."""

import warnings


def register() -> None:
    import torch.distributed

    if not torch.distributed.is_available():
        return
    try:
        # Importing it registers the backend. If that import is what brought us here, it does so in a moment.
        import ccl_rs.torch  # noqa: F401
    except Exception as error:
        # Raising would break `import torch`, also for programs that never use the backend.
        message = f'ccl-rs: no backend "ccl" and no CCL_TORCH_REPLACE on PyTorch {torch.__version__}: {error}'
        warnings.warn(message, RuntimeWarning, stacklevel=1)
