package kube

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"egress-guard/userspace/decide"
)

const (
	component = "egress-guard"

	podEventInterval  = 5 * time.Minute // between the Events of one pod
	nodeEventInterval = 5 * time.Second // between those of the node, after a burst
	eventBurst        = 25
)

// A notice is an Event that waits to be sent.
type notice struct {
	uid             string
	pod             *pod
	reason, message string
	time            time.Time
}

// Refused puts an Event on the pod that has this cgroup, unless it has had one
// lately. It does not block.
func (p *Pods) Refused(cgroup string, d decide.Decision) {
	uid, now := locate(cgroup).uid, time.Now()

	p.quick.Lock()
	defer p.quick.Unlock()
	pod := p.pods[uid]
	if pod == nil || now.Sub(p.reported[uid]) < podEventInterval {
		return
	}
	reason, verb := "EgressRefused", "are refused"
	if d.Outcome == decide.WouldRefuse {
		reason, verb = "EgressWouldBeRefused", "would be refused"
	}
	message := fmt.Sprintf("Outbound requests of function %s %s with 429: the %s budget of %d is spent. %s",
		d.Function, verb, d.Budget, d.Limit, d.Detail())
	select {
	case p.notices <- notice{uid, pod, reason, message, now}:
		p.reported[uid] = now
	default:
	}
}

// Blocked puts an Event on each pod that has one of these cgroups, however lately it
// has had another, unless it has been told of the block that was given at this time.
// It does not wait.
func (p *Pods) Blocked(cgroups []string, b decide.Block, given time.Time) {
	end := "'egress-guard unblock'"
	if !b.Until.IsZero() {
		end = b.Until.UTC().Format(time.RFC3339)
	}
	message := fmt.Sprintf("An operator has blocked function %s. Its outbound requests are refused with 429 until %s.", b.Function, end)

	p.quick.Lock()
	defer p.quick.Unlock()
	for _, cgroup := range cgroups {
		uid := locate(cgroup).uid
		if p.pods[uid] == nil || p.blocks[uid][b.Function].Equal(given) {
			continue
		}
		select {
		case p.notices <- notice{uid, p.pods[uid], "EgressBlocked", message, time.Now()}:
			if p.blocks[uid] == nil {
				p.blocks[uid] = map[string]time.Time{}
			}
			p.blocks[uid][b.Function] = given
		default:
		}
	}
}

func (p *Pods) sendEvents(ctx context.Context) {
	pace := rate.NewLimiter(rate.Every(nodeEventInterval), eventBurst)
	for pace.Wait(ctx) == nil {
		select {
		case <-ctx.Done():
		case r := <-p.notices:
			if err := p.api.create(ctx, "/api/v1/namespaces/"+r.pod.Namespace+"/events", r.event(p.opts.NodeName)); err != nil {
				p.opts.Logger.Warn("cannot record an Event", "pod", r.pod.String(), "error", err)
			}
		}
	}
}

func (r notice) event(node string) eventObject {
	return eventObject{
		ObjectMeta: metav1.ObjectMeta{GenerateName: r.pod.Name + "-", Namespace: r.pod.Namespace},
		// kubectl looks a static pod's Events up by the kubelet's UID, which is the cgroup's.
		InvolvedObject: objectReference{APIVersion: "v1", Kind: "Pod", Namespace: r.pod.Namespace, Name: r.pod.Name, UID: types.UID(r.uid)},
		Type:           "Warning",
		Reason:         r.reason,
		Message:        r.message,
		Source:         eventSource{Component: component, Host: node},
		FirstTimestamp: metav1.NewTime(r.time),
		LastTimestamp:  metav1.NewTime(r.time),
		Count:          1,
	}
}
