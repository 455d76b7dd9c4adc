package main

import (
	"testing"
	"time"
)

func TestSecondsNeedNoUnit(t *testing.T) {
	for text, want := range map[string]time.Duration{"60": time.Minute, "0.5": 500 * time.Millisecond, "5m": 5 * time.Minute, "0": 0} {
		var got seconds
		if err := got.Set(text); err != nil || time.Duration(got) != want {
			t.Errorf("%q: got %v, %v; want %v", text, time.Duration(got), err, want)
		}
	}
	for _, text := range []string{"", "soon", "NaN", "1e99"} {
		if new(seconds).Set(text) == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestTheCommandLineBeatsTheEnvironment(t *testing.T) {
	t.Setenv("EGRESS_GUARD_MAX_TRACES", "5")
	t.Setenv("EGRESS_GUARD_DRAIN_TIMEOUT", "7")
	flags := newRunCommand().Flags()
	if err := flags.Parse([]string{"--max-traces=6"}); err != nil {
		t.Fatal(err)
	}
	if err := setFromEnvironment(flags); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"max-traces": "6", "drain-timeout": "7"} {
		if got := flags.Lookup(name).Value.String(); got != want {
			t.Errorf("--%s is %s, want %s", name, got, want)
		}
	}
}
