#!/bin/sh
# Usage: init.sh OPTION...   (those of `offshoot cluster init`)
# Runs before the rest of compose.yaml. It makes the cluster's secrets in /cluster unless they are
# there, and gives each party its own, in its volume under /parties.
set -eu
umask 077
OWNER=1000:1000
cluster=/cluster/offshoot
s3=/cluster/s3

offshoot cluster init $cluster "$@" >/dev/null

mkdir -p $s3
if [ ! -s $s3/keys ]; then
  echo "$(openssl rand -hex 10) $(openssl rand -hex 20)" >$s3/keys.new
  mv $s3/keys.new $s3/keys
fi
read -r key secret <$s3/keys
printf 'MINIO_ROOT_USER=%s\nMINIO_ROOT_PASSWORD=%s\n' "$key" "$secret" >$s3/env
# MinIO looks for these two names.
if ! openssl x509 -in $s3/public.crt -checkend $((365 * 86400)) >/dev/null 2>&1; then
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 825 -subj /CN=s3 \
    -CA $cluster/ca.crt -CAkey $cluster/ca.key -keyout $s3/private.key -out $s3/public.crt \
    -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:s3
fi
# MinIO makes this folder if it can, and its volume is read-only.
mkdir -p -m 755 /parties/s3/CAs
# To MinIO, a folder is a bucket.
mkdir -p /data/s3/offshoot

# Parties may be running, so each file is replaced whole.
give() {
  cat >"$1.new"
  chown $OWNER "$1.new"
  mv "$1.new" "$1"
}
for party in /parties/*; do
  name=${party##*/}
  [ "$name" = s3 ] && from=$s3 || from=$cluster/$name
  for file in "$from"/*; do give "$party/${file##*/}" <"$file"; done
done
for name in snapshot-store image-cache; do
  give /parties/$name/s3.env <<EOF
OFFSHOOT_STORE_URL=s3://offshoot
OFFSHOOT_S3_ENDPOINT=https://s3:9000
AWS_ACCESS_KEY_ID=$key
AWS_SECRET_ACCESS_KEY=$secret
EOF
done
# Links to artifacts are for the host.
sed "s|^\(OFFSHOOT_PUBLIC_URL=.*\)//gateway:7700|\1//127.0.0.1:$GATEWAY_PORT|" $cluster/gateway/env |
  give /parties/gateway/env
chown $OWNER /data/* /data/s3/offshoot

# For `docker compose cp`: the client's settings as they are on the host.
mkdir -p /client
cp $cluster/client/ca.crt /client/
sed -e "s|//gateway:7700|//127.0.0.1:$GATEWAY_PORT|" -e "s|//nats:4222|//127.0.0.1:$NATS_PORT|" \
  -e /^NODE_EXTRA_CA_CERTS=/d $cluster/client/env >/client/env
sync -f /cluster
