# The steps that docs/operations.md is written in. Source this from bash with
# RELEASE and HOSTS set, in the directory that holds certs/.

on() { ssh "root@$1" "${@:2}"; }

# addresses PORT lists that port on every machine.
addresses() {
  local host list=
  for host in $HOSTS; do list+=,$host:$1; done
  echo "${list#,}"
}

# doyen runs the release's command as an admin, through the present HOSTS.
doyen() { DOYEN_GATEWAY=$(addresses 7420) DOYEN_CERTS=certs/admin "$RELEASE/doyen" "$@"; }

# push_release HOST... copies the binaries and the units. What is running carries on.
push_release() {
  local host
  for host; do
    tar -cf - -C "$RELEASE" doyen doyen-core doyen-edge | on "$host" tar -xof - -C /usr/local/bin/
    tar -cf - -C "$RELEASE/deploy/systemd" doyen-core.service doyen-edge.service | on "$host" tar -xof - -C /etc/systemd/system/
    on "$host" systemctl daemon-reload
  done
}

# push_certs HOST... copies the servers' credentials, and gives them time to be read.
push_certs() {
  local host
  for host; do
    tar -cf - -C certs core edge | on "$host" 'tar -xof - -C /etc/doyen/ &&
      chown -R doyen-core /etc/doyen/core && chown -R doyen-edge /etc/doyen/edge'
  done
  sleep 2
}

# provision HOST... prepares new machines.
provision() {
  local host
  for host; do
    on "$host" 'mkdir -p /var/lib/doyen-core && mkdir -p -m 755 /etc/doyen && for user in doyen-core doyen-edge; do
      id $user >/dev/null 2>&1 || useradd --system --shell /usr/sbin/nologin $user; done'
  done
  push_release "$@"
  push_certs "$@"
}

# configure writes every machine's settings, which a server reads when it starts.
# SETTINGS may hold more, such as "DOYEN_MAX_TTL=30s DOYEN_LOG_FORMAT=json".
configure() {
  local host
  for host in $HOSTS; do
    printf '%s\n' "HOST=$host" "DOYEN_NAME=$host" "DOYEN_PEERS=$(addresses 7400)" \
      "DOYEN_CORE=$(addresses 7400)" "DOYEN_JOIN=$(addresses 7410)" ${SETTINGS:-} |
      on "$host" 'cat > /etc/doyen/doyen.env'
  done
}

# ready core|edge HOST waits for a server, and fails after about two minutes.
ready() {
  local port=7402
  [[ $1 == core ]] || port=7422
  curl -fs --noproxy '*' -o /dev/null --max-time 5 --retry 120 --retry-delay 1 --retry-max-time 120 --retry-all-errors "http://$2:$port/readyz" ||
    { echo "the $1 on $2 is not ready; see journalctl -u doyen-$1 there" >&2 && return 1; }
}

# start HOST... starts all of them before it waits, as a new cluster needs every core.
start() {
  local host
  for host; do on "$host" systemctl enable --now doyen-core doyen-edge; done
  for host; do ready core "$host" && ready edge "$host" || return; done
}

# roll core|edge restarts one server at a time, and none unless all are ready.
roll() {
  local host
  for host in $HOSTS; do ready "$1" "$host" || return; done
  for host in $HOSTS; do on "$host" systemctl restart "doyen-$1" && ready "$1" "$host" || return; done
}

# retire_cores stops every core, and moves its data to the path that it leaves in OLD.
retire_cores() {
  local host
  OLD=/var/lib/doyen-core/old-$(date +%s)
  for host in $HOSTS; do on "$host" systemctl stop doyen-core || return; done
  for host in $HOSTS; do on "$host" "test ! -e /var/lib/doyen-core/data || mv /var/lib/doyen-core/data $OLD" || return; done
}

# refound HOST PATH founds a cluster from a backup or a data directory on that machine.
refound() {
  on "$1" "chown -R doyen-core /var/lib/doyen-core && echo DOYEN_RESTORE=$2 >> /etc/doyen/doyen.env" &&
    start $HOSTS &&
    configure # drops DOYEN_RESTORE, which a second start would refuse
}
