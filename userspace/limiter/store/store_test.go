package store

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"egress-guard/userspace/limiter"
	lt "egress-guard/userspace/limiter/limitertest"
	"egress-guard/userspace/wire/trace"
)

// The tests against real servers are in tests/outside.

func file(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestBadOptionsNameTheFlagAndHideThePassword(t *testing.T) {
	const url = "redis://store.test"
	for _, test := range []struct {
		options Options
		flag    string
	}{
		{Options{URL: "store.test:6379"}, "--store "},
		{Options{URL: "http://:hunter2@store.test"}, "--store "},
		{Options{URL: "redis://:hunter2/x@store.test"}, "--store "},
		{Options{URL: "redis://me:1/hunter2@store.test"}, "--store "},
		{Options{URL: "redis://me:1#hunter2@store.test"}, "--store "},
		{Options{URL: "redis://me:1?hunter2@store.test"}, "--store "},
		{Options{URL: "redis://:hunter2%@store.test"}, "--store "},
		{Options{URL: url + "?masterset=x"}, "master_set"},
		{Options{URL: url, Prefix: "a{b}"}, "--store-prefix"},
		{Options{URL: url, Timeout: -1}, "--store-timeout"},
		{Options{URL: url, PasswordFile: "/nonexistent"}, "--store-password-file"},
		{Options{URL: url, PasswordFile: file(t, "\n")}, "is empty"},
		{Options{URL: url, CAFile: file(t, "")}, "rediss://"},
		{Options{URL: "rediss://store.test", CAFile: file(t, "text")}, "no PEM"},
	} {
		_, err := test.options.parse()
		if err == nil || !strings.Contains(err.Error(), test.flag) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v: got %v, want an error with %q", test.options, err, test.flag)
		}
	}
}

func TestPasswordSources(t *testing.T) {
	const url = "redis://me:in%2Furl@store.test/2?addr=other.test:7000"
	for want, options := range map[string]Options{
		"in/url":  {URL: url},
		"in env":  {URL: url, Password: "in env\n"},
		"in file": {URL: url, Password: "in env", PasswordFile: file(t, "\uFEFFin file\r\n")},
	} {
		c, err := options.parse()
		if err != nil {
			t.Fatal(err)
		}
		if got, _ := c.password(); got != want || c.address != "redis://store.test:6379,other.test:7000" {
			t.Errorf("got %q at %s, want %q", got, c.address, want)
		}
	}
}

// Agents of other releases use these very keys: see formatVersion.
func TestKeysOfVersion1(t *testing.T) {
	c := limiter.Charge{
		Function: "shop/a:{b}",
		Trace:    trace.ID{0xab, 15: 1},
		Counter:  limiter.Counter{Scope: "shop", TTL: time.Minute, Observe: true},
	}
	got := functionOf(&c).appendKeys(traceOf(&c).appendKeys(nil, "p"), "p")
	c.Counter = limiter.Counter{Name: "a b", Scope: "shop", TTL: time.Second}
	got = traceOf(&c).appendKeys(got, "p")
	if want := []string{
		"p:v1:trace:{ab000000000000000000000000000001}:observe:60000:shop:",
		"p:v1:trace:{ab000000000000000000000000000001}:enforce:60000:shop:",
		"p:v1:function:{shop%2Fa%3A%7Bb%7D}:observe:60000::",
		"p:v1:function:{shop%2Fa%3A%7Bb%7D}:enforce:60000::",
		"p:v1:trace:{ab000000000000000000000000000001}:enforce:1000::a+b",
	}; !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

func TestStartsWithAServerThatNeverReplies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		start := time.Now()
		s, err := Open(limiter.NewTable(10), Options{
			URL:    "redis://store.test",
			Logger: slog.New(slog.NewTextHandler(&log, nil)),
			Dial: func(context.Context, string, string) (net.Conn, error) {
				client, server := net.Pipe()
				go func() { _, _ = io.Copy(io.Discard, server) }()
				return client, nil
			},
		})
		if err != nil {
			t.Fatal(err)
		}
		if n := lt.Admitted(s, 100, lt.Charge(lt.Global(3))); n != 3 || time.Since(start) > 2*time.Second {
			t.Errorf("admitted %d, after %v", n, time.Since(start))
		}
		time.Sleep(time.Minute)
		if status := s.Status(); status.Up || status.Error == "" {
			t.Errorf("status = %+v", status)
		}
		if problems, err := testutil.CollectAndLint(s); err != nil || len(problems) > 0 {
			t.Errorf("lint: %v, %v", problems, err)
		}
		s.Close()
		time.Sleep(time.Minute) // for the last attempt to end
		if strings.Count(log.String(), "\n") != 1 {
			t.Errorf("want one line, got:\n%s", &log)
		}
	})
}

func TestSpentBudgetsAreBounded(t *testing.T) {
	var spent spentBudgets
	now := time.Now()
	refusal := answer{Shared: limiter.Shared{Spent: limiter.Local}, repeatUntil: now.Add(time.Minute)}
	for range maxSpent + 10 {
		c := lt.Charge(lt.NewTrace)
		spent.remember(&c, refusal)
	}
	if spent.prune(now); len(spent.budgets) != maxSpent {
		t.Errorf("%d are remembered", len(spent.budgets))
	}
	if spent.prune(refusal.repeatUntil); len(spent.budgets) != 0 {
		t.Errorf("%d outlast their windows", len(spent.budgets))
	}
}
