# Job scripts written for Intel's binding source this file. ccl-rs needs none of its variables.
