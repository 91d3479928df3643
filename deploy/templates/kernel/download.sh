# An mmdebstrap hook. Downloads the kernel that the metapackage points to today into the current
# folder. apt checks it against the archive's signed index.
set -eu
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"

package=$(apt-cache depends linux-image-6.12-cloud-amd64 | sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p')
[ -n "$package" ] || {
  echo "Debian 12's package lists have no linux-image-6.12-cloud-amd64" >&2
  exit 1
}
apt-get download "$package"
