#!/usr/bin/env bash
# Each argument is "URL,TRACEPARENT,UPLOAD_SIZE", and gets one line.
set -euo pipefail

for call; do
	IFS=, read -r url traceparent size <<<"$call"
	if reply=$(head -c "$size" /dev/zero |
		curl -sS -w '%{http_code}' -H "traceparent: $traceparent" --data-binary @- "$url"); then
		body=${reply%???}
		echo "${reply: -3} ${body%$'\n'}"
	else
		echo error
	fi
done
