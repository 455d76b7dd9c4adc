package kube

import (
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	utilruntime "k8s.io/apimachinery/pkg/util/runtime"

	"egress-guard/userspace/decide"
)

const (
	wholePod = "pods: {namespace: shop}"
	appOnly  = "pods: {namespace: shop, containers: [app]}"
)

func TestMain(m *testing.M) {
	// One of these paces errors by the real clock, which is decades off a bubble's.
	utilruntime.ErrorHandlers = nil //nolint:reassign // client-go offers no other way
	m.Run()
}

func inBubble(t *testing.T, story func(n *node)) {
	synctest.Test(t, func(t *testing.T) { story(newNode(t)) })
}

// pass moves the bubble's clock on.
func pass(d time.Duration) {
	<-time.After(d)
	synctest.Wait()
}

func TestContainerIsSelectedBeforeItHasAStatus(t *testing.T) {
	inBubble(t, func(n *node) {
		set := policies(n.t, wholePod+"\nonAgentDown: deny")
		n.start().putPod("", "", "")
		n.expect(set, "/kubepods", "open")
		n.expect(set, "/kubepods/burstable", "open")
		n.expect(set, podDir, "open deny")
		n.expect(set, dirA, "shop/web container")
		n.expect(set, dirA+"/child", "")
		if !n.Synced() || n.server.selector != "spec.nodeName=node-1" {
			n.t.Errorf("synced: %v, with field selector %q", n.Synced(), n.server.selector)
		}
	})
}

func TestSyncIsAnnouncedThoughNothingChanged(t *testing.T) {
	inBubble(t, func(n *node) { n.expectChange(func() { n.start() }) })
}

func TestOnlyTheWayToPodsIsOpen(t *testing.T) {
	inBubble(t, func(n *node) {
		set := policies(n.t, wholePod)
		n.start()
		n.write("cgroup/kubelet.slice/kubelet-kubepods.slice/cgroup.procs", "")
		n.putPod("", "", "")
		n.expect(set, "/", "open")
		n.expect(set, "/kubelet.slice", "open")
		n.expect(set, "/kubelet", "")
		n.expect(set, "/system.slice", "")
		n.expect(policies(n.t, "cgroup: /a"), podDir, "")
	})
}

func TestLabelsApplyLive(t *testing.T) {
	inBubble(t, func(n *node) {
		set := policies(n.t, "pods: {namespace: shop, labels: {guard: yes-please}}")
		n.start().putPod("", "", "")
		n.expect(set, podDir, "")
		n.expect(set, dirA, "")
		n.expectChange(func() { n.putPod(`,"labels":{"guard":"yes-please"}`, "", "") })
		n.expect(set, dirA, "shop/web container")

		before := n.changes.Load()
		n.putPod(`,"labels":{"guard":"yes-please"},"annotations":{"a":"b"}`, "", `,"podIP":"10.0.0.1"`)
		if n.changes.Load() != before {
			n.t.Error("a change that selection does not read called Changed")
		}
	})
}

func TestAChangeNamesOnlyTheCgroupsThatItTouches(t *testing.T) {
	const otherPod = "/kubepods/pod99999999-1111-2222-3333-444455556666"
	inBubble(t, func(n *node) {
		expectChanged := func(want ...string) {
			n.t.Helper()
			if got := n.TakeChanged(); !slices.Equal(got, want) {
				n.t.Errorf("%q have changed, want %q", got, want)
			}
		}
		set := policies(n.t, wholePod)
		n.start()
		n.run(dirA, "10", "node", "app")
		n.putPod("", "", "")
		expectChanged("/") // the way to the pods has been found

		n.expect(set, dirA, "shop/web container")
		n.expect(set, otherPod, "open")
		n.putPod(`,"labels":{"a":"b"}`, "", "")
		expectChanged(podDir)
		pass(maxWait)
		expectChanged(otherPod)
		expectChanged()
	})
}

func TestContainersAreNamedByTheirMounts(t *testing.T) {
	inBubble(t, func(n *node) {
		set := policies(n.t, appOnly)
		n.start().putPod("", "", "")
		n.run(dirA, "10", "runc:[2:INIT]", "")
		n.expect(set, dirA, "container waiting")
		pass(3 * maxWait) // a slow start holds no traffic, so it does not use up the wait
		n.expect(set, dirA, "container waiting")
		n.expectChange(func() {
			n.run(dirA, "10", "node", "app")
			pass(pollInterval)
		})
		n.expect(set, dirA, "shop/web container")

		n.run(dirB+"/container", "11", "envoy", "sidecar")
		n.expect(set, dirB, "container")

		sandbox := podDir + "/" + strings.Repeat("c", 64)
		n.run(sandbox, "12", "pause", "")
		n.expect(set, sandbox, "container")
	})
}

func TestASlowRuntimeDoesNotUseUpTheWait(t *testing.T) {
	for command, args := range map[string]string{"exe": "runc\x00init\x00", "6": "/usr/sbin/runc\x00init\x00", "3": "/usr/bin/crun\x00create\x00"} {
		inBubble(t, func(n *node) {
			set := policies(n.t, appOnly)
			n.start().putPod("", "", "")
			n.run(dirA, "10", command, "")
			n.write("proc/10/cmdline", args)
			n.expect(set, dirA, "container waiting")
			pass(3 * maxWait)
			n.run(dirA, "10", "job", "app")
			pass(pollInterval)
			n.expect(set, dirA, "shop/web container")
		})
	}
}

func TestNamelessContainerGoesUntilItsStatusComes(t *testing.T) {
	inBubble(t, func(n *node) {
		set := policies(n.t, "key: default\n"+wholePod, "key: app\npriority: 1\n"+appOnly)
		n.start().putPod("", "", "")
		n.run(dirA, "10", "node", "")
		n.expect(set, dirA, "container waiting")
		n.expectChange(func() { pass(maxWait) })
		n.expect(set, dirA, "container unguardable")
		n.expectChange(func() {
			n.putPod("", "", `,"containerStatuses":[{"name":"app","containerID":"cri-o://`+idA+`"}],
				"initContainerStatuses":[{"name":"sidecar","containerID":"cri-o://`+idB+`"}]`)
		})
		n.expect(set, dirA, "app container")
		n.expect(set, dirB, "default container")
	})
}

func TestAPIServerAway(t *testing.T) {
	inBubble(t, func(n *node) {
		set := policies(n.t, wholePod)
		n.server.goAway()
		n.run(dirA, "10", "node", "app")
		n.start().putPod("", "", "")
		n.expect(set, podDir, "open")
		n.expect(set, dirA, "container waiting")
		n.expectChange(func() { pass(maxWait) })
		n.expect(set, podDir, "open unguardable")
		n.expect(set, dirA, "container")
		pass(time.Hour)
		if n.Synced() || n.Err() == nil {
			n.t.Errorf("synced: %v, error: %v", n.Synced(), n.Err())
		}

		n.expectChange(func() {
			n.server.answerWith(0)
			pass(retryInterval)
		})
		n.expect(set, dirA, "shop/web container")
		if err := n.Err(); err != nil {
			n.t.Error(err)
		}

		n.server.goAway()
		pass(time.Hour)
		n.expect(set, dirA, "shop/web container")
		n.start().expect(set, dirA, "shop/web container") // the next agent
	})
}

func TestSavedPodsOfTheFirstReleaseOpen(t *testing.T) {
	inBubble(t, func(n *node) {
		n.write("pods-v1.json", `{"`+uid+`":{"namespace":"shop","name":"web-1","workload":"web",
			"labels":{"a":"b"},"containers":{"app":"`+idA+`","sidecar":""}}}`)
		n.server.goAway()
		n.start().expect(policies(n.t, "pods: {namespace: shop, labels: {a: b}, containers: [app]}"), dirA, "shop/web container")
	})
}

func TestDeletedPodIsGuardedUntilItsCgroupGoes(t *testing.T) {
	inBubble(t, func(n *node) {
		set := policies(n.t, appOnly)
		n.start().putPod("", "", "")
		n.run(dirA, "10", "node", "app")
		n.expect(set, dirA, "shop/web container")
		n.Refused(dirA, decide.Decision{})
		n.server.put(podsPath+"/web", "")
		pass(2 * tidyInterval)
		n.expect(set, dirA, "shop/web container")

		if err := os.RemoveAll(n.dir + "/cgroup" + podDir); err != nil {
			n.t.Fatal(err)
		}
		pass(tidyInterval)
		if left := len(n.pods) + len(n.live) + len(n.dirs) + len(n.waits) + len(n.reported); left != 0 {
			n.t.Errorf("%d entries are left", left)
		}
	})
}

func TestStaticPodIsFoundByItsHash(t *testing.T) {
	const hash = "0123456789abcdef0123456789abcdef"
	annotation := `,"annotations":{"kubernetes.io/config.mirror":"` + hash + `"}`
	inBubble(t, func(n *node) {
		set := policies(n.t, wholePod)
		n.start().putPod(annotation, "", "")
		n.expect(set, "/kubepods/pod"+hash+"/"+idA, "container waiting")
		n.putPod(annotation+`,"ownerReferences":[{"kind":"Node","name":"node-1","controller":true}]`, "", "")
		n.expect(set, "/kubepods/pod"+hash+"/"+idA, "shop/web container")
	})
}

func TestSandboxedRuntimesAreReported(t *testing.T) {
	for handler, want := range map[string]string{"runsc": "unguardable", "kata-qemu": "unguardable", "nvidia": "open"} {
		inBubble(t, func(n *node) {
			n.server.put("/apis/node.k8s.io/v1/runtimeclasses/special", `{"handler":"`+handler+`"}`)
			n.start().putPod("", `,"runtimeClassName":"special"`, "")
			n.expect(policies(n.t, wholePod), podDir, want)
			n.expect(policies(n.t, "pods: {namespace: other}"), podDir, "")
		})
	}
}

func TestAgentsAreNeverSelected(t *testing.T) {
	inBubble(t, func(n *node) {
		set := policies(n.t, `pods: {namespace: "*"}`)
		owner := `,"ownerReferences":[{"kind":"DaemonSet","name":"guard","controller":true}]`
		n.start().putPod(owner, "", "")
		n.expect(set, dirA, "shop/guard container")
		n.putPod(owner+`,"namespace":"system"`, "", "")
		n.expect(set, dirA, "")
	})
}

func TestARefusalDoesNotWaitForASlowRead(t *testing.T) {
	inBubble(t, func(n *node) {
		n.start().putPod("", "", "")
		n.mu.Lock() // as Select does while it reads a container's mounts
		n.Refused(dirA, decide.Decision{})
		n.mu.Unlock()
		synctest.Wait()

		if events := n.server.events; len(events) != 1 {
			n.t.Errorf("events: %+v", events)
		}
	})
}

func TestEventsAreRateLimited(t *testing.T) {
	inBubble(t, func(n *node) {
		n.start().putPod("", "", "")
		refused := decide.Decision{Function: "shop/web", Budget: decide.Global, Limit: 5, RetryAfter: time.Second}
		for range 100 {
			n.Refused(dirA+"/child", refused)
			n.Refused("/system.slice/other", refused)
		}
		pass(podEventInterval)
		refused.Outcome = decide.WouldRefuse
		n.Refused(dirA, refused)
		synctest.Wait()

		events := n.server.events
		if len(events) != 2 || events[0].Reason != "EgressRefused" || events[1].Reason != "EgressWouldBeRefused" {
			n.t.Fatalf("events: %+v", events)
		}
		if e := events[0]; e.InvolvedObject != (objectReference{"v1", "Pod", "shop", "web", uid}) ||
			!strings.Contains(e.Message, "shop/web are refused with 429: the global budget of 5") {
			n.t.Errorf("event: %+v", e)
		}
	})
}

func TestABlockIsOneEventOnEachPod(t *testing.T) {
	inBubble(t, func(n *node) {
		tell := func(given int64) {
			n.Blocked([]string{dirA, dirA + "/child", "/system.slice/other"}, decide.Block{Function: "shop/web", Until: time.Unix(60, 0)}, time.Unix(given, 0))
			synctest.Wait()
		}
		n.start()
		tell(1) // the pod starts after the block
		n.putPod("", "", "")
		n.Refused(dirA, decide.Decision{Function: "shop/web", Budget: decide.Global})
		tell(1)
		tell(1)

		events := n.server.events
		if len(events) != 2 || events[1].Reason != "EgressBlocked" || !strings.Contains(events[1].Message, "until 1970-01-01T00:01:00Z") {
			n.t.Errorf("events: %+v", events)
		}
		if tell(2); len(n.server.events) != 3 {
			n.t.Errorf("events after a second block: %+v", n.server.events)
		}
	})
}

func TestUninstalled(t *testing.T) {
	const name = daemonSetsPath + "/guard"
	object := func(more string) string {
		return `{"apiVersion":"apps/v1","kind":"DaemonSet","metadata":{"namespace":"system","name":"guard","resourceVersion":"2"` + more + `}}`
	}
	for story, test := range map[string]struct {
		happen func(*fakeAPI)
		want   bool
	}{
		"a restart":                  {func(*fakeAPI) {}, false},
		"the API server is away":     {(*fakeAPI).goAway, false},
		"the pod was deleted hard":   {func(f *fakeAPI) { f.answerWith(http.StatusUnauthorized) }, false},
		"deleted and installed anew": {func(f *fakeAPI) { f.put(name, ""); f.put(name, object("")) }, false},
		"deleted in the foreground":  {func(f *fakeAPI) { f.put(name, object(`,"deletionTimestamp":"2000-01-01T00:00:00Z"`)) }, true},
		"deleted after its roles":    {func(f *fakeAPI) { f.answerWith(http.StatusForbidden); f.put(name, "") }, true},
		"deleted between watches":    {func(f *fakeAPI) { f.answerWith(http.StatusUnauthorized); f.endWatches() }, true},
		"deleted unseen":             {func(f *fakeAPI) { delete(f.objects, name) }, true},
	} {
		t.Run(story, func(t *testing.T) {
			inBubble(t, func(n *node) {
				n.server.put(name, object(""))
				n.start()
				test.happen(n.server)
				pass(time.Minute)
				if got := n.Uninstalled(n.t.Context()); got != test.want {
					n.t.Errorf("Uninstalled is %v", got)
				}
			})
		})
	}
}
