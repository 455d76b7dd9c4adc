package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// wantGRPCWebRefusal checks that a trace gets so many calls, and then status 8 in a head with no body.
func wantGRPCWebRefusal(t *testing.T, client *http.Client, url string, id rig.Trace, admitted int) {
	t.Helper()
	const contentType = "application/grpc-web+json"
	for i := range admitted + 2 {
		request, err := http.NewRequestWithContext(rig.Context(t), http.MethodPost, url+"/shop.Cart/Add", strings.NewReader("\x00\x00\x00\x00\x02{}"))
		rig.Check(t, err)
		request.Header = http.Header{"Traceparent": {id.Parent()}, "Content-Type": {contentType}}
		response, err := client.Do(request)
		rig.Check(t, err)
		body, err := io.ReadAll(response.Body)
		rig.Check(t, err)
		response.Body.Close()
		field := response.Header.Get
		rig.Equal(t, "status", response.StatusCode, http.StatusOK)
		if i < admitted {
			rig.Equal(t, "grpc-status within budget", field("grpc-status"), "")
			continue
		}
		rig.Equal(t, "the refusal over "+response.Proto,
			fmt.Sprintf("%s %s %s %q", field("content-type"), field("grpc-status"), field("grpc-retry-pushback-ms"), body), contentType+` 8 -1 ""`)
		rig.Equal(t, "grpc-message names the trace", strings.Contains(field("grpc-message"), string(id)), true)
	}
}

func TestARefusedGRPCWebCallGetsStatus8(t *testing.T) {
	t.Parallel()
	n := newHTTPSNode(t)
	wantGRPCWebRefusal(t, n.function.Client(), n.remote.Serve(80, nil).URL, rig.NewTrace(), 2)
	for i, protocol := range []string{"http/1.1", "h2"} {
		api := n.remote.ServeHTTPS(443+i, n.Issue(inspectedHost), nil, protocol)
		wantGRPCWebRefusal(t, n.Client(n.function, inspectedHost), api.URL, rig.NewTrace(), 2)
	}
}

func TestARefusedGRPCWebArrivalGetsStatus8(t *testing.T) {
	w := newGatewayWorld(t)
	wantGRPCWebRefusal(t, w.gateway.Client(), w.front.URL, w.sentOn(), arrivalBudget)
}
