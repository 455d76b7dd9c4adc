//go:build bench

package bench

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"egress-guard/tests/rig"
)

// These rows count requests a second, with wrk or h2load as the client.

const inFlight = 64

// A load calls a service through a contender, for some seconds.
type load struct {
	command func(who string, s service, seconds int) []string
	result  func(r *runner, s service, seconds int) throughput
}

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
// in a namespace where the guard is at work. A refusal brings all its programs there.
func (b *bench) unselected() []trial {
	node := b.guarded()
	rig.Refused(b.t, node.functions[refuseService.Name].Get("http://"+b.address(guard, refuseService).String(), rig.Untraced))
	clients := map[string]*rig.Function{direct: b.unguarded, guard: node.Function("/bystander")}
	return []trial{func() {
		_, got := b.race(plainService, b.wrk("same-trace"), withoutPeers, func(who string, _ service) *rig.Function { return clients[who] })
		for i, who := range withoutPeers {
			b.record("unselected", who, got[i].rate)
		}
	}}
}

// contest returns one trial, in which the contenders take turns.
func (b *bench) contest(work string, s service, l load, contenders []string) []trial {
	for _, who := range contenders {
		b.client(who, s) // starts its agent
	}
	return []trial{func() {
		var audits []func(requests int)
		for _, who := range contenders {
			audits = append(audits, b.audit(who, s))
		}
		runners, got := b.race(s, l, contenders, b.client)
		for i, who := range contenders {
			audits[i](got[i].requests)
			r, ran := runners[i], float64(got[i].requests)/got[i].rate
			b.record(work, who, got[i].rate)
			b.results.add(work+proxyBusySuffix, who, min(1, r.proxyBusy/ran))
			b.results.add(work+loadBusySuffix, who, min(1, r.loadBusy/ran))
			b.results.add(work+costSuffix, who, 1e6*r.proxyBusy/float64(got[i].requests))
		}
	}}
}

// race runs a load for each contender, in turns, until each has had the seconds of one measurement.
func (b *bench) race(s service, l load, contenders []string, client func(string, service) *rig.Function) (runners []*runner, got []throughput) {
	seconds := *secondsFlag * len(contenders)
	for _, who := range contenders {
		runners = append(runners, &runner{client: client(who, s), command: l.command(who, s, seconds)})
	}
	b.inTurns(seconds, runners...)
	for _, r := range runners {
		got = append(got, l.result(r, s, seconds))
	}
	return runners, got
}

// wrk returns a load in one of the modes of testdata/wrk.lua.
func (b *bench) wrk(mode string) load {
	return load{
		command: func(who string, s service, seconds int) []string {
			return b.wrkCommand(fmt.Sprint("http://", b.address(who, s)), mode, rig.NewTrace(), seconds)
		},
		result: b.wrkResult,
	}
}

func (b *bench) wrkCommand(origin, mode string, trace rig.Trace, seconds int) []string {
	script, err := filepath.Abs("testdata/wrk.lua")
	rig.Check(b.t, err)
	return []string{
		"wrk", "-t1", fmt.Sprint("-c", inFlight), fmt.Sprint("-d", seconds), "-s", script, origin + requestPath, "--", mode, string(trace),
	}
}

func (b *bench) wrkResult(r *runner, s service, seconds int) throughput {
	n := b.numbers(r.out.String(), `result: (\d+) (\d+) (\d+) (\d+)`)
	requests, microseconds, refused, failed := int(n[0]), n[1], int(n[2]), n[3]
	counted, others := requests-refused, refused
	allowed := 0
	if s.Refuse {
		// The first request of the trace passes, and nginx admits one more a minute.
		counted, others, allowed = refused, requests-refused, 1+seconds/60
	}
	if counted == 0 || others > allowed || failed > 0 {
		b.t.Fatalf("%s: wrong answers:\n%s", r.command, &r.out)
	}
	return throughput{counted, float64(counted) / (microseconds/1e6 - r.paused.Seconds())}
}

// h2load returns a load over TLS. Its handshakes fall in the warm-up.
func (b *bench) h2load(protocol string, connections int) load {
	return load{
		command: func(who string, s service, seconds int) []string {
			return []string{
				"h2load", "--npn-list", protocol, "--warm-up-time", fmt.Sprint(500*seconds / *secondsFlag, "ms"),
				fmt.Sprint("-D", seconds), fmt.Sprint("-c", connections), fmt.Sprint("-m", inFlight/connections),
				"-H", "traceparent: " + rig.NewTrace().Parent(), "--connect-to", b.address(who, s).String(),
				fmt.Sprintf("https://%s:%d%s", originName, s.Port, requestPath),
			}
		},
		result: func(r *runner, _ service, seconds int) throughput {
			out := r.out.String()
			n := b.numbers(out, `(\d+) succeeded, (\d+) failed, (\d+) errored`)
			if n[0] == 0 || n[1]+n[2] > 0 || !strings.Contains(out, "Application protocol: "+protocol) ||
				!strings.Contains(out, "TLS_AES_128_GCM_SHA256") {
				b.t.Fatalf("%s: wrong answers, protocol or cipher:\n%s", r.command, out)
			}
			return throughput{int(n[0]), n[0] / (float64(seconds) * r.share)}
		},
	}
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
