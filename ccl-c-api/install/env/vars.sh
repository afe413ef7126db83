# Source this from bash or zsh to build and run programs against the tree that it lies in.
# Other shells do not tell a sourced file where it is: set CCL_ROOT first.

if [ -n "${BASH_VERSION:-}" ]; then
    eval 'ccl_script=${BASH_SOURCE[0]}'
elif [ -n "${ZSH_VERSION:-}" ]; then
    eval 'ccl_script=${(%):-%x}'
else
    ccl_script=${CCL_ROOT:-}/env/vars.sh
fi

if [ ! -f "$ccl_script" ]; then
    echo "vars.sh: in this shell, set CCL_ROOT to the folder that holds env/ before you source it" >&2
    unset ccl_script
    return 1
fi

CCL_ROOT=$(dirname -- "$(dirname -- "$(readlink -f -- "$ccl_script")")")
export CCL_ROOT
# Intel's script sets these, and Horovod's build would look in subfolders of those names.
unset CCL_CONFIGURATION CCL_CONFIGURATION_PATH
export PATH="$CCL_ROOT/bin${PATH:+:$PATH}"
export CPATH="$CCL_ROOT/include${CPATH:+:$CPATH}"
export LIBRARY_PATH="$CCL_ROOT/lib${LIBRARY_PATH:+:$LIBRARY_PATH}"
export LD_LIBRARY_PATH="$CCL_ROOT/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export PKG_CONFIG_PATH="$CCL_ROOT/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}"
export CMAKE_PREFIX_PATH="$CCL_ROOT${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"
unset ccl_script
