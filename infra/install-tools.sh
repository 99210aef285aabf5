#!/bin/sh
# Installs the programs that the tests and `make up` use, unless they are on PATH: from conda-forge
# into the folder given, or else from Debian. What cannot be had is named, and its tests skip.
set -u
prefix=$1
PATH=$PATH:$prefix/bin

have() { command -v "$1" >/dev/null; }

from_conda_forge() {
    for conda in micromamba mamba conda; do
        have $conda || continue
        if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
        $conda $verb --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$@"
        return
    done
    return 1
}

from_debian() {
    have apt-get && [ "$(id -u)" = 0 ] && apt-get -qq update &&
        DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
}

wanted=
for pair in redis-server:redis-server weed:seaweedfs docker-compose:docker-compose \
    kubectl:kubernetes-client; do
    have "${pair%:*}" || wanted="$wanted ${pair#*:}"
done
[ -d "$prefix/include/simde" ] || wanted="$wanted simde"

if [ -n "$wanted" ] && ! from_conda_forge $wanted; then
    echo "Could not install from conda-forge (it takes micromamba or conda):$wanted" >&2
    have redis-server || from_debian redis-server
fi
have chromium || from_debian chromium fonts-liberation ||
    echo "Could not install chromium, which the browser tests need." >&2
exit 0
