# The small libraries, for an account that has no root. The compiler, MPI, CUDA and NCCL are the
# site's own. docs/operators.md has the steps.
name: blutrain
channels:
  - conda-forge
  - nodefaults
dependencies:
  - jansson
  - json-c
  - libduckdb>=1.5
  - libmicrohttpd
  - libsqlite
  - libutf8proc
  - pcre2
  - pkg-config
  - protobuf-c
  - xxhash
  - yaml
  - zeromq
  - zlib
  - zstd
