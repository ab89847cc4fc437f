#!/usr/bin/env bash
# Packs an installation that was staged under STAGE/usr.
#
#     make-deb.sh STAGE VERSION OUTPUT_FOLDER
set -euo pipefail
stage=$(realpath "$1") version=$2 output=$(realpath "$3")
install -D -m 644 -t "$stage/lib/systemd/system" "$(dirname "$0")/../slurm/blutrain.service"
strip --strip-debug "$stage"/usr/bin/* "$stage"/usr/lib/libblutrain.so.*

# The GPU modules and bt-compile do not count: each is used if the machine has what it needs.
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
mkdir "$scratch/debian" && touch "$scratch/debian/control"
libraries=$(cd "$scratch" && dpkg-shlibdeps -O "$stage"/usr/bin/bt{,-submit,-coordinator,-worker})

mkdir -p "$stage/DEBIAN"
cat >"$stage/DEBIAN/control" <<END
Package: blutrain
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: BluTrain developers
Section: science
Priority: optional
Installed-Size: $(du -sk "$stage" | cut -f1)
Depends: ${libraries#shlibs:Depends=}, openmpi-bin
Recommends: libmlir-19, binutils
Suggests: slurm-client, munge
Description: training service for Slurm clusters
 Trains language models from a short spec, on one machine or under Slurm,
 and carries them through time limits, pre-emption and failures.
END
chmod -R u=rwX,go=rX "$stage"
dpkg-deb --root-owner-group --build "$stage" "$output"
