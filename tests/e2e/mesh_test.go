package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"egress-guard/tests/rig"
)

// wantMeshed checks that two calls of a trace pass the mesh once, and that the third is refused.
func wantMeshed(t *testing.T, m mesh, app *rig.Function, url string) {
	t.Helper()
	trace := rig.NewTrace()
	for range 2 {
		reply := app.Get(url, trace)
		rig.Equal(t, m.name+": the answer of "+url, fmt.Sprint(reply.Status, reply.Header[viaHeader]), fmt.Sprint(http.StatusOK, []string{m.name}))
	}
	rig.Equal(t, m.name+": proxies that the refused call passed", len(app.Get(url, trace).Header[viaHeader]), 0)
	rig.Refused(t, app.Get(url, trace))
}
