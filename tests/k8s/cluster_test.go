//go:build k8s

package k8s

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// patience is how long an emulated cluster may take to reach a state.
const patience = 10 * time.Minute

// cluster drives Kubernetes for one test. It polls the API directly, because
// every start of kubectl costs an emulated processor seconds.
type cluster struct {
	*testing.T

	server string
	client *http.Client
}

func connect(t *testing.T) cluster {
	if _, err := os.Stat("/run/vm/job"); err != nil {
		t.Fatal("this test runs only in the test VM: use make test-k8s")
	}
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	c := cluster{T: t}
	c.check(err)
	c.server = config.Host
	c.client, err = rest.HTTPClientFor(config)
	c.check(err)
	return c
}

// step runs one part of the story as a subtest.
func (c cluster) step(name string, story func(cluster)) bool {
	return c.Run(name, func(t *testing.T) {
		c := cluster{t, c.server, c.client}
		t.Cleanup(func() {
			if t.Failed() {
				c.describe()
			}
		})
		story(c)
	})
}

func (c cluster) describe() {
	out, _ := exec.Command("bash", "-c", `kubectl get pods -A -o wide
		kubectl get events -A --field-selector type=Warning | tail -n 20
		kubectl -n "$0" exec daemonset/egress-guard -- egress-guard status
		tail -n 40 /var/log/pods/{"$0",shop}_*/*/*.log`, agentNamespace).CombinedOutput()
	c.Logf("the cluster:\n%s", out)
}

func (c cluster) check(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c cluster) expect(what, got, want string) {
	c.Helper()
	if got != want {
		c.Errorf("%s: got %q, want %q", what, got, want)
	}
}

// await polls until state returns want.
func (c cluster) await(what, want string, state func() string) {
	c.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(2 * time.Second) {
		got := state()
		if got == want {
			return
		}
		if time.Now().After(deadline) {
			c.Fatalf("%s: still %q, want %q", what, got, want)
		}
	}
}

// run runs a command line whose arguments hold no spaces, and then more arguments.
func (c cluster) run(line string, more ...string) string {
	c.Helper()
	args := append(strings.Fields(line), more...)
	var stderr bytes.Buffer
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		c.Fatalf("%s: %v\n%s%s", line, err, out, &stderr)
	}
	return string(out)
}

// get reads from the API server, which may time out while pods start.
func (c cluster) get(path string, into any) {
	c.Helper()
	c.await("GET "+path, "200 OK", func() string {
		response, err := c.client.Get(c.server + path)
		if err != nil {
			return err.Error()
		}
		defer response.Body.Close()
		if response.StatusCode == http.StatusOK {
			c.check(json.NewDecoder(response.Body).Decode(into))
		}
		return response.Status
	})
}

// send makes a JSON request to the API server, with more headers as names and
// values. It returns "" for success, and otherwise the server's answer.
func (c cluster) send(method, path, body string, headers ...string) string {
	c.Helper()
	request, err := http.NewRequest(method, c.server+path, strings.NewReader(body))
	c.check(err)
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := c.client.Do(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	answer, _ := io.ReadAll(response.Body)
	if response.StatusCode < http.StatusMultipleChoices {
		return ""
	}
	return response.Status + string(answer)
}

func (c cluster) patch(path, body string) {
	c.Helper()
	c.await("PATCH "+path, "", func() string { return c.send(http.MethodPatch, path, body) })
}

// create makes those objects of a List that belong to this set-up.
func (c cluster) create(file string) {
	c.Helper()
	var list struct{ Items []unstructured.Unstructured }
	c.readYAML(file, &list)
	for _, object := range list.Items {
		if cmp.Or(object.GetLabels()["setup"], setup) != setup {
			continue
		}
		group := "/apis/"
		if object.GetAPIVersion() == "v1" {
			group = "/api/"
		}
		body, err := object.MarshalJSON()
		c.check(err)
		path := group + object.GetAPIVersion() + "/namespaces/" + object.GetNamespace() + "/" + strings.ToLower(object.GetKind()) + "s"
		if failure := c.send(http.MethodPost, path, string(body)); failure != "" {
			c.Fatalf("POST %s: %s", path, failure)
		}
	}
}

func (c cluster) readYAML(file string, into any) {
	c.Helper()
	text, err := os.ReadFile(file)
	c.check(err)
	c.check(yaml.Unmarshal(text, into))
}

// setPolicies changes files of the agent's ConfigMap, and waits until state returns want.
func (c cluster) setPolicies(files map[string]string, want string, state func() string) {
	c.Helper()
	patch, err := json.Marshal(map[string]any{"data": files})
	c.check(err)
	c.patch("/api/v1/namespaces/"+agentNamespace+"/configmaps/egress-guard", string(patch))
	c.awaitPolicies(want, state)
}

// awaitPolicies waits until state returns want. It touches the agent's pod meanwhile,
// which has the kubelet update the volume.
func (c cluster) awaitPolicies(want string, state func() string) {
	c.Helper()
	namespace, agent := "/api/v1/namespaces/"+agentNamespace, c.pod(agentSelector)
	c.await("after a change of policies", want, func() string {
		c.patch(namespace+"/pods/"+agent.Name, `{"metadata":{"annotations":{"touched":"`+rand.Text()+`"}}}`)
		return state()
	})
}

type pod struct {
	metav1.ObjectMeta `json:"metadata"`

	Status struct {
		Phase, PodIP      string
		Conditions        []struct{ Type, Status, Message string }
		ContainerStatuses []struct{ RestartCount int }
	}
}

func (p pod) ready() bool {
	for _, condition := range p.Status.Conditions {
		if condition.Type == "Ready" {
			return condition.Status == "True" && p.DeletionTimestamp == nil
		}
	}
	return false
}

func (c cluster) pods(selector string) []pod {
	c.Helper()
	var list struct{ Items []pod }
	c.get("/api/v1/pods?labelSelector="+url.QueryEscape(selector), &list)
	return list.Items
}

// pod waits until selector matches just one pod, and that is ready.
func (c cluster) pod(selector string) pod {
	c.Helper()
	var found []pod
	c.await("the pods with "+selector, "[true]", func() string {
		found = c.pods(selector)
		var ready []bool
		for _, p := range found {
			ready = append(ready, p.ready())
		}
		return fmt.Sprint(ready)
	})
	return found[0]
}

const (
	agentSelector = "app.kubernetes.io/name=egress-guard"
	untraced      = ""
)

var direct = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 2 * time.Minute}

// visit makes a request from the node, which no policy selects. It returns the
// body of a 200, and otherwise what went wrong.
func visit(target, trace string) string {
	request, err := http.NewRequest(http.MethodGet, target, nil)
	if err != nil {
		return err.Error()
	}
	if trace != untraced {
		request.Header.Set("Traceparent", "00-"+trace+"-00f067aa0ba902b7-01")
	}
	response, err := direct.Do(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		return fmt.Sprint(response.Status, err)
	}
	return string(body)
}

// call has the pod make one request on a new connection, and returns its status or error.
func (p pod) call(target, trace string) string {
	return visit("http://"+p.Status.PodIP+":8080/call?url="+url.QueryEscape(target), trace)
}

// calls makes n calls, and sums their outcomes up as "10 x 200, 2 x 429".
func (p pod) calls(n int, target, trace string) string {
	return tally(n, func() string { return p.call(target, trace) })
}

func tally(n int, try func() string) string {
	var runs []string
	last, count := "", 0
	for range n {
		if outcome := try(); count > 0 && outcome == last {
			count++
			runs = runs[:len(runs)-1]
		} else {
			last, count = outcome, 1
		}
		runs = append(runs, fmt.Sprintf("%d x %s", count, last))
	}
	return strings.Join(runs, ", ")
}

// metric returns the value of one of an agent's series, or "" if it has none.
func (p pod) metric(series string) string {
	for line := range strings.Lines(visit("http://"+p.Status.PodIP+":9464/metrics", untraced)) {
		if value, ok := strings.CutPrefix(line, series+" "); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func newTrace() string {
	var id [16]byte
	rand.Read(id[:])
	return fmt.Sprintf("%x", id)
}
