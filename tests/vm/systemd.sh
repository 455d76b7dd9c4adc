#!/usr/bin/env bash
# Tests deploy/systemd under a real systemd. It installs files and starts
# services, so it runs only in the VM: make test-systemd.
set -euo pipefail

if [[ ! -d /run/vm/units ]]; then
	echo "run this through make test-systemd" >&2
	exit 2
fi

unit=/run/vm/units/egress-guard.service
policy=/etc/egress-guard/policies/checkout.yaml
installed=/usr/local/bin/egress-guard
trap '(($? == 0)) || { systemctl status --no-pager egress-guard || true; cat /run/agent.log; }' EXIT

expect() {
	if [[ $2 != "$3" ]]; then
		echo "FAIL: $1: got '$2', want '$3'"
		exit 1
	fi
	echo "ok: $1"
}

property() { systemctl show --value --property "$1" egress-guard; }

# calls COUNT makes that many calls of one trace as checkout.service, and prints
# how many got each status. 000 is a failure to connect.
calls() {
	echo "$1" >/run/calls
	systemctl reload checkout
	uniq -c /run/statuses | xargs
}

cat >/run/vm/units/checkout.service <<'END'
[Service]
ExecStart=/bin/sleep infinity
ExecReload=-/bin/sh -c 'exec curl -s -o /dev/null -w "%%{http_code}\\n" \
  -H traceparent:00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01 \
  "http://127.0.0.1:8080/?[1-$$(cat /run/calls)]" >/run/statuses'
END
mkdir /run/www
echo hello >/run/www/index.html
/run/vm/busybox httpd -p 127.0.0.1:8080 -h /run/www

ln -sf /run/vm/bin/egress-guard "$installed"
install -D -m 644 deploy/systemd/checkout.yaml "$policy"
sed -i 's/ttl: 60/ttl: 3600/' "$policy" # outlasts the test, however slow the VM
echo 'onAgentDown: deny' >>"$policy"
cp deploy/systemd/egress-guard.service "$unit"
expect "systemd-analyze finds nothing" "$(SYSTEMD_UNIT_PATH=/run/vm/units systemd-analyze verify --man=no "$unit" 2>&1)" ""
# There is no journal here, and the test wants time to look at the crashed state.
printf '[Service]\nStandardOutput=append:/run/agent.log\nRestartSec=1h\n' >>"$unit"
# Emulation may starve a healthy agent for seconds.
watchdog=$((3 * $(sed -n 's/^WatchdogSec=//p' "$unit")))
printf 'TimeoutStartSec=5min\nWatchdogSec=%s\nEnvironment=EGRESS_GUARD_STALL_TIMEOUT=%s\n' "$watchdog" "$watchdog" >>"$unit"
systemctl daemon-reload

systemctl start egress-guard
systemctl start checkout
expect "the policy is in force once the unit has started" "$(calls 25)" "20 200 5 429"

first=$(property MainPID)
systemctl reload egress-guard
second=$(property MainPID)
expect "a reload replaces the agent" "$(pidof egress-guard) $((second != first))" "$second 1"
expect "the spent trace stays spent" "$(calls 1)" "1 429"

ln -sf /bin/false "$installed"
expect "a reload to a broken binary fails" "$(systemctl reload egress-guard 2>/dev/null || echo failed)" failed
expect "and the agent goes on" "$(property ActiveState) $(property MainPID) $(calls 1)" "active $second 1 429"
ln -sf /run/vm/bin/egress-guard "$installed"

sleep $((watchdog + 10))
expect "a successor keeps the watchdog quiet" "$(property ActiveState) $(property MainPID)" "active $second"

kill -STOP "$second"
until [[ $(property SubState) == auto-restart ]]; do sleep 0.2; done
expect "the watchdog ends a stalled agent" "$(property Result)" watchdog
systemctl restart egress-guard

kill -9 "$(property MainPID)"
until [[ $(property SubState) == auto-restart ]]; do sleep 0.2; done
expect "deny outlives a crash" "$(calls 1)" "1 000"
systemctl restart egress-guard
expect "a restart guards again" "$(calls 25)" "20 200 5 429"

systemctl stop egress-guard
expect "it stops cleanly" "$(property Result)" success
egress-guard uninstall
expect "calls go direct after uninstall" "$(calls 1)" "1 200"
