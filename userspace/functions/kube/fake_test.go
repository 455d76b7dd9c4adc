package kube

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"k8s.io/client-go/rest"

	"egress-guard/policy"
)

const (
	podsPath       = "/api/v1/pods"
	daemonSetsPath = "/apis/apps/v1/namespaces/system/daemonsets"

	uid    = "0a1b2c3d-1111-2222-3333-444455556666"
	podDir = "/kubepods/burstable/pod" + uid
)

var (
	idA, idB   = strings.Repeat("a", 64), strings.Repeat("b", 64)
	dirA, dirB = podDir + "/" + idA, podDir + "/" + idB
)

// fakeAPI is an API server in memory, so that it works under synctest.
type fakeAPI struct {
	mu       sync.Mutex
	objects  map[string]string // JSON by path
	watches  map[string]*io.PipeWriter
	status   int // of every new request, unless 0; -1 refuses the connection
	selector string
	events   []eventObject
	patches  []string
}

func (f *fakeAPI) RoundTrip(r *http.Request) (*http.Response, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	response := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}}}
	body := f.objects[r.URL.Path]
	list := map[string]string{
		podsPath: `"v1","kind":"PodList"`, nodesPath: `"v1","kind":"NodeList"`, daemonSetsPath: `"apps/v1","kind":"DaemonSetList"`,
	}[r.URL.Path]
	if r.URL.Path == podsPath {
		f.selector = r.FormValue("fieldSelector")
	}
	switch {
	case f.status < 0:
		return nil, errors.New("connection refused")
	case f.status > 0:
		response.StatusCode, body = f.status, ""
	case r.Method == http.MethodPost:
		f.events = append(f.events, eventObject{})
		if err := json.NewDecoder(r.Body).Decode(&f.events[len(f.events)-1]); err != nil {
			return nil, err
		}
	case r.Method == http.MethodPatch:
		patch, _ := io.ReadAll(r.Body)
		f.patches = append(f.patches, string(patch))
	case r.FormValue("watch") == "true":
		reader, writer := io.Pipe()
		context.AfterFunc(r.Context(), func() { writer.Close() })
		response.Body, f.watches[r.URL.Path] = reader, writer
		return response, nil
	case list != "":
		var items []string
		for name, object := range f.objects {
			if path.Dir(name) == r.URL.Path {
				items = append(items, object)
			}
		}
		body = fmt.Sprintf(`{"apiVersion":%s,"metadata":{"resourceVersion":"1"},"items":[%s]}`, list, strings.Join(items, ","))
	case body == "":
		response.StatusCode = http.StatusNotFound
	}
	response.Body = io.NopCloser(strings.NewReader(body))
	return response, nil
}

// put stores an object, or deletes it if it is empty, and lets the watcher act on that.
func (f *fakeAPI) put(name, object string) {
	f.mu.Lock()
	event := `{"type":"MODIFIED","object":` + object + `}`
	if object == "" {
		event = `{"type":"DELETED","object":` + f.objects[name] + `}`
		delete(f.objects, name)
	} else {
		f.objects[name] = object
	}
	watch := f.watches[path.Dir(name)]
	f.mu.Unlock()
	if watch != nil {
		io.WriteString(watch, event)
	}
	synctest.Wait()
}

func (f *fakeAPI) answerWith(status int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.status = status
}

func (f *fakeAPI) endWatches() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, watch := range f.watches {
		watch.Close()
	}
}

func (f *fakeAPI) goAway() {
	f.answerWith(-1)
	f.endWatches()
}

// node is a machine's files, an API server, and the agent's view of them.
type node struct {
	*Pods

	t       *testing.T
	server  *fakeAPI
	dir     string
	changes atomic.Int64
}

func newNode(t *testing.T) *node {
	return &node{t: t, dir: t.TempDir(), server: &fakeAPI{objects: map[string]string{}, watches: map[string]*io.PipeWriter{}}}
}

func (n *node) start() *node {
	n.t.Helper()
	client, err := newAPI(&rest.Config{Host: "http://api.invalid", Transport: n.server})
	if err != nil {
		n.t.Fatal(err)
	}
	n.Pods, err = start(n.t.Context(), Options{
		NodeName: "node-1", CgroupRoot: n.dir + "/cgroup", StateDir: n.dir, ReadState: os.ReadFile, DaemonSet: "system/guard",
		Logger: slog.New(slog.DiscardHandler),
	}, client, n.dir+"/proc")
	if err != nil {
		n.t.Fatal(err)
	}
	go n.countChanges(n.Changed())
	synctest.Wait()
	return n
}

func (n *node) countChanges(changed <-chan struct{}) {
	for {
		select {
		case <-changed:
			n.changes.Add(1)
		case <-n.t.Context().Done():
			return
		}
	}
}

func (n *node) write(name, content string) {
	n.t.Helper()
	file := filepath.Join(n.dir, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, []byte(content), 0o644)); err != nil {
		n.t.Fatal(err)
	}
}

// run puts a process in a cgroup, with the mounts of the named container if there is a name.
func (n *node) run(cgroup, pid, command, container string) {
	mounts := "1 0 0:1 / / rw - overlay overlay rw\n"
	if container != "" {
		mounts += "2 1 8:1 /var/lib/kubelet/pods/" + uid + "/containers/" + container + "/5f3a /dev/termination-log rw - ext4 /dev/sda1 rw\n"
	}
	n.write("proc/"+pid+"/mountinfo", mounts)
	n.write("proc/"+pid+"/comm", command+"\n")
	n.write("cgroup"+cgroup+"/cgroup.procs", pid+"\n")
}

// putPod stores the pod shop/web, with containers app and sidecar. The
// arguments are more members of its parts, each with a leading comma.
func (n *node) putPod(metadata, spec, status string) {
	n.server.put(podsPath+"/web", `{"apiVersion":"v1","kind":"Pod",
		"metadata":{"namespace":"shop","name":"web","uid":"`+uid+`","resourceVersion":"2"`+metadata+`},
		"spec":{"nodeName":"node-1","initContainers":[{"name":"sidecar"}],"containers":[{"name":"app"}]`+spec+`},
		"status":{"phase":"Running"`+status+`}}`)
}

// expect compares a match, written as the function followed by the flags that are set.
func (n *node) expect(set *policy.Set, cgroup, want string) {
	n.t.Helper()
	m := n.Select(set, cgroup)
	got := bytes.NewBufferString(m.Function)
	for i, set := range []bool{m.Open, m.Newborn.Policy != nil && m.Newborn.Policy.DenyWhenDown, m.Container, m.Waiting, m.Unguardable != ""} {
		if set {
			got.WriteString([]string{" open", " deny", " container", " waiting", " unguardable"}[i])
		}
	}
	if got := strings.TrimSpace(got.String()); got != want {
		n.t.Errorf("%s is %q, want %q", cgroup, got, want)
	}
}

// expectChange checks that the agent is told of what action does.
func (n *node) expectChange(action func()) {
	n.t.Helper()
	before := n.changes.Load()
	action()
	synctest.Wait()
	if n.changes.Load() == before {
		n.t.Error("Changed was not called")
	}
}

func policies(t *testing.T, heads ...string) *policy.Set {
	t.Helper()
	var all []*policy.Policy
	for i, head := range heads {
		p, err := policy.Parse(fmt.Sprint(i, ".yaml"), []byte(head+"\nrules: [{matches: '.*', ttl: 60, budget: {local: 1, global: 1}}]"))
		if err != nil {
			t.Fatal(err)
		}
		all = append(all, p)
	}
	return policy.NewSet(all...)
}
