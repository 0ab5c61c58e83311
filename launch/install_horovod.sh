#!/usr/bin/env bash
# Build Horovod for the torch in .venv, and install it there. `pip install horovod` fails with current torch.
# Needs g++ and cmake 3. MPI support is built if mpicxx is found. GPU support is built if nvcc and a GPU are found, or
# if HOROVOD_CUDA=1. NCCL comes from $HOROVOD_NCCL_HOME, or else from the copy that was installed with torch.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/launch/setup.sh"
python=$root/.venv/bin/python
version=0.28.1

export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 HOROVOD_WITH_GLOO=1
features=gloo
if command -v mpicxx >/dev/null; then
  export HOROVOD_WITH_MPI=1
  features+=-mpi
else
  export HOROVOD_WITHOUT_MPI=1
fi
has_gpu() { "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; }
if [ "${HOROVOD_CUDA:-}" = 1 ] || { command -v nvcc >/dev/null && has_gpu; }; then
  features+=-cuda
  torchs_nccl=$("$python" -c 'import nvidia.nccl as n; print(n.__path__[0])' 2>/dev/null || echo /usr)
  nccl=${HOROVOD_NCCL_HOME:-$torchs_nccl}
  # torch's copy lacks the libnccl.so that CMake looks for, so CMake is given the path of the versioned file.
  nccl_library=$(find "$nccl"/lib* -maxdepth 2 -name libnccl.so.2 -print -quit 2>/dev/null || true)
  if [ -e "$nccl/include/nccl.h" ] && [ -n "$nccl_library" ]; then
    export HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_NCCL_LINK=SHARED HOROVOD_NCCL_HOME=$nccl
    features+=-nccl
  else
    echo "warning: $nccl has no NCCL, so gradients will go through CPU memory, which is slow. Set HOROVOD_NCCL_HOME." >&2
  fi
fi

# The extension only works with the torch and Python versions it was built for, so both are in the cache key.
build=$("$python" -c 'import sys, importlib.metadata as m; print(m.version("torch"), sys.implementation.cache_tag, sep="-")')
build=horovod-$version-patches2-torch-$build-$features
wheels=${IMTRAIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/imtrain}/$build
installed=$root/.venv/installed-$build
if [ -e "$installed" ]; then
  echo "Horovod is installed ($features)."
  exit
fi

if ! compgen -G "$wheels/*.whl" >/dev/null; then
  for tool in g++ cmake make; do
    command -v $tool >/dev/null || { echo "Building Horovod needs $tool: install it and run this again." >&2; exit 1; }
  done
  echo "Building Horovod ($features). This takes a few minutes, once."
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  "$python" -m pip install --quiet setuptools wheel packaging cffi
  "$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary horovod -d "$work" "horovod==$version"
  tar -xzf "$work/horovod-$version.tar.gz" -C "$work"
  cd "$work/horovod-$version"
  # Current torch headers need C++20.
  sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 20/' CMakeLists.txt horovod/torch/CMakeLists.txt
  # Horovod's second Gloo context ignores the chosen network interface, and advertises the address of the host name.
  sed -i '/::InitializeForProcessSet/,/^}/s/iface = gloo_iface_/iface = global_context.gloo_iface_/' horovod/common/gloo/gloo_context.cc
  # PyPI's torch is a CUDA build, which would make Horovod look for a CUDA compiler.
  [[ $features == *cuda* ]] || sed -i 's/torch.version.cuda is not None/False/' cmake/Modules/FindPytorch.cmake
  [[ $features != *nccl* ]] || sed -i "1i set(NCCL_LIBRARY \"$nccl_library\")" cmake/Modules/FindNCCL.cmake
  MAKEFLAGS=${MAKEFLAGS:--j$(nproc)} "$python" -m pip wheel --quiet --no-deps --no-build-isolation -w "$work/wheel" .
  mkdir -p "$wheels"
  mv "$work"/wheel/*.whl "$wheels"
  cd "$root"
fi
"$python" -m pip install --quiet --force-reinstall --no-deps "$wheels"/*.whl
"$python" -m pip install --quiet cloudpickle packaging cffi
touch "$installed"
echo "Horovod is installed ($features)."
