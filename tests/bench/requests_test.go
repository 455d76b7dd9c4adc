//go:build bench

package bench

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"egress-guard/tests/rig"
)

// These rows count requests a second, with wrk or h2load as the client.

const inFlight = 64

// A load calls a service as a client, through a contender, for some seconds.
type load func(client *rig.Function, who string, s service, seconds int) throughput

type throughput struct {
	requests int
	rate     float64
}

func (b *bench) keepAlive() []trial {
	return b.contest("keepalive", plainService, b.wrk("same-trace"), everyone)
}

func (b *bench) largeResponses() []trial {
	return b.contest("16k", largeService, b.wrk("same-trace"), everyone)
}

func (b *bench) newTraces() []trial {
	return b.contest("traces", plainService, b.wrk("new-traces"), everyone[1:])
}

func (b *bench) manyRules() []trial {
	return b.contest("rules", rulesService, b.wrk("same-trace"), everyone[1:])
}

func (b *bench) refusals() []trial {
	return b.contest("refusals", refuseService, b.wrk("same-trace"), everyone[1:])
}

func (b *bench) connections() []trial {
	return b.contest("connections", plainService, b.wrk("close"), everyone)
}

func (b *bench) unreadTLS() []trial {
	return b.contest("tls", unreadService, b.h2load("http/1.1", inFlight), withoutPeers)
}

func (b *bench) https() []trial {
	return b.contest("https", httpsService, b.h2load("http/1.1", inFlight), inspectors())
}

func (b *bench) http2() []trial {
	return b.contest("http2", http2Service, b.h2load("h2", 8), inspectors())
}

// inspectors returns the contenders that read HTTPS.
func inspectors() []string {
	if *baselineFlag == "" {
		return everyone[1:]
	}
	return []string{guard, baseline, haproxy, nginx}
}

// unselected compares a node without an agent to a cgroup that no policy selects,
// in a namespace where the guard is at work.
func (b *bench) unselected() []trial {
	node := b.guarded()
	node.functions[plainService.Name].Get("http://"+b.address(guard, plainService).String(), rig.NewTrace())
	clients := map[string]*rig.Function{direct: b.unguarded, guard: node.Function("/bystander")}
	var trials []trial
	for _, who := range withoutPeers {
		trials = append(trials, func() {
			b.record("unselected", who, b.wrk("same-trace")(clients[who], who, plainService, *secondsFlag).rate)
		})
	}
	return trials
}

// contest returns a trial of the load for each contender.
func (b *bench) contest(work string, s service, run load, contenders []string) (trials []trial) {
	for _, who := range contenders {
		client := b.client(who, s)
		measure := func() int {
			var got throughput
			proxyBusy, loadBusy := b.busy(func() { got = run(client, who, s, *secondsFlag) })
			b.record(work, who, got.rate)
			b.results.add(work+proxyBusySuffix, who, proxyBusy)
			b.results.add(work+loadBusySuffix, who, loadBusy)
			b.results.add(work+costSuffix, who, 1e6*proxyBusy/got.rate)
			return got.requests
		}
		trials = append(trials, b.trial(who, s, measure))
	}
	return trials
}

// wrk returns a load in one of the modes of testdata/wrk.lua.
func (b *bench) wrk(mode string) load {
	script, err := filepath.Abs("testdata/wrk.lua")
	rig.Check(b.t, err)
	return func(client *rig.Function, who string, s service, seconds int) throughput {
		out := b.runLoad(client, seconds, "wrk", "-t1", fmt.Sprint("-c", inFlight), fmt.Sprint("-d", seconds), "-s", script,
			fmt.Sprint("http://", b.address(who, s), requestPath), "--", mode, string(rig.NewTrace()))
		n := b.numbers(out, `result: (\d+) (\d+) (\d+) (\d+)`)
		requests, microseconds, refused, failed := int(n[0]), n[1], int(n[2]), n[3]
		counted, others := requests-refused, refused
		allowed := 0
		if s.Refuse {
			// The first request of the trace passes, and nginx admits one more a minute.
			counted, others, allowed = refused, requests-refused, 1+seconds/60
		}
		if counted == 0 || others > allowed || failed > 0 {
			b.t.Fatalf("%s, %s: wrong answers:\n%s", who, s.Name, out)
		}
		return throughput{counted, float64(counted) / microseconds * 1e6}
	}
}

// h2load returns a load over TLS. Its handshakes fall in the warm-up.
func (b *bench) h2load(protocol string, connections int) load {
	return func(client *rig.Function, who string, s service, seconds int) throughput {
		out := b.runLoad(client, seconds, "h2load", "--npn-list", protocol, "--warm-up-time", "700ms",
			fmt.Sprint("-D", seconds), fmt.Sprint("-c", connections), fmt.Sprint("-m", inFlight/connections),
			"-H", "traceparent: "+rig.NewTrace().Parent(), "--connect-to", b.address(who, s).String(),
			fmt.Sprintf("https://%s:%d%s", originName, s.Port, requestPath))
		n := b.numbers(out, `(\d+) succeeded, (\d+) failed, (\d+) errored`)
		if n[0] == 0 || n[1]+n[2] > 0 || !strings.Contains(out, "Application protocol: "+protocol) ||
			!strings.Contains(out, "TLS_AES_128_GCM_SHA256") {
			b.t.Fatalf("%s, %s: wrong answers, protocol or cipher:\n%s", who, s.Name, out)
		}
		return throughput{int(n[0]), n[0] / float64(seconds)}
	}
}

func (b *bench) runLoad(client *rig.Function, seconds int, program string, args ...string) string {
	// Kept from the rig, which would print every load's output after a failure.
	var out strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = &out, &out
	if client.Spawn(cmd).WaitFor(time.Duration(seconds)*time.Second+rig.Patience).Code != 0 {
		b.t.Fatalf("%s failed:\n%s", program, &out)
	}
	return out.String()
}

// numbers returns the groups of pattern's match in a program's output.
func (b *bench) numbers(out, pattern string) (values []float64) {
	match := regexp.MustCompile(pattern).FindStringSubmatch(out)
	if match == nil {
		b.t.Fatalf("no %q in:\n%s", pattern, out)
	}
	for _, text := range match[1:] {
		value, err := strconv.ParseFloat(text, 64)
		rig.Check(b.t, err)
		values = append(values, value)
	}
	return values
}
