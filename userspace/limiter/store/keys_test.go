package store

import (
	"testing"
	"time"

	"egress-guard/userspace/limiter"
)

func TestAValueIsEscapedAndSplitsOnlyTheFunctionsKey(t *testing.T) {
	whole := limiter.Charge{Function: "a", Counter: limiter.Counter{TTL: time.Second}}
	split := whole
	split.Counter.Value = "{b}: *"
	if got, want := functionOf(&split).key("p"), "p:v1:function:{a}:enforce:1000:::%7Bb%7D%3A+%2A"; got != want {
		t.Errorf("the function's key is %s, want %s", got, want)
	}
	if got, want := traceOf(&split).key("p"), traceOf(&whole).key("p"); got != want {
		t.Errorf("the trace's key is %s, want %s", got, want)
	}
}
