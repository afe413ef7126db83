import os

# Libraries look for a GPU when they are imported. Asking CUDA itself keeps forked ranks from using it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
