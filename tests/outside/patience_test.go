//go:build outside

package outside

import (
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// These tests sit out the agent's longer waits, which are multiples of this.
const shortStall = "--stall-timeout=1s"

func wantBudgetOfTwo(t *testing.T, f *rig.Function, url string) {
	t.Helper()
	rig.Await(t, "admitted of 3", func() int { return f.Admitted(3, url, rig.NewTrace()) }, 2)
}

func TestASuccessorGivesUpOnAFrozenAgent(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 2"))
	agent := node.Start()
	agent.Suspend()

	successor := node.Launch(shortStall)

	successor.AwaitOutput("to hand it over")
	rig.Equal(t, "it says so while it waits", successor.Running(), true)
	result := successor.Wait()
	if result.Code != 1 || !strings.Contains(result.Stderr, "another agent holds") {
		t.Errorf("it ended with %d", result.Code)
	}
	agent.Resume()
	wantBudgetOfTwo(t, node.Container("/fn/a"), api.URL)
	agent.Upgrade()
}

func TestAnAgentThatFreezesAsItIsDismissedIsKilled(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 2"))
	a, spent := node.Container("/fn/a"), rig.NewTrace()
	agent := node.Start()
	rig.Equal(t, "admitted", a.Admitted(3, api.URL, spent), 2)

	// As it resigns, it closes each listener, and gives unfinished requests a second.
	begin := func(conn net.Conn, err error) bool {
		if err == nil {
			t.Cleanup(func() { conn.Close() })
			_, _ = io.WriteString(conn, "GET /")
		}
		return err == nil
	}
	var successor *rig.Agent
	rig.Eventually(t, "the agent resigns", func() bool {
		begin(node.DialContext(t.Context(), "tcp", rig.MetricsAddr))
		serving := begin(net.Dial("unix", filepath.Join(node.StateDir, "agent.sock")))
		if successor == nil {
			successor = node.Launch(shortStall)
		}
		return !serving
	})
	agent.Suspend()

	successor.AwaitOutput("the running agent to stop serving")
	rig.Equal(t, "exit status of the frozen agent", agent.Wait().Code, -1)
	successor.AwaitReady()
	wantBudgetOfTwo(t, a, api.URL)
	rig.Refused(t, a.Get(api.URL, spent))
}

func TestASuccessorThatHangsWithTheCountsIsKilled(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 2"))
	a := node.Container("/fn/a")
	agent := node.Start(shortStall)
	agent.AwaitOutput("msg=guarding")

	hanging := node.Spawn(exec.Command("python3", "-c", `
import socket, sys, time
s = socket.socket(socket.AF_UNIX)
s.connect(sys.argv[1])
files = socket.recv_fds(s, 1, 4)
s.sendall(b'{"name":"counts"}')
time.sleep(600)`, filepath.Join(node.StateDir, "takeover.sock")))

	rig.Equal(t, "its exit status", hanging.Wait().Code, -1)
	agent.AwaitOutput("has been killed")
	wantBudgetOfTwo(t, a, api.URL)
	agent.Upgrade()
}

// An agent whose time to drain runs out gives up on a successor, puts its own programs
// back, and exits. A go-between makes that happen just after the successor has attached.
func TestASuccessorGuardsAfterAnAgentThatGaveUpOnItAndEnded(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 2"))
	a := node.Container("/fn/a")
	agent := node.Start()
	agent.AwaitOutput("msg=guarding")
	between := node.Spawn(exec.Command("python3", "-uc", `
import os, select, socket, sys, time
path = sys.argv[1]
os.rename(path, path + "~")
def meet():
    s = socket.socket(socket.AF_UNIX)
    s.connect(path + "~")
    return s, socket.recv_fds(s, 1, 4)
listener = socket.socket(socket.AF_UNIX)
listener.bind(path)
listener.listen()
print("listening")
new, _ = listener.accept()
old, (first, files, _, _) = meet()
socket.send_fds(new, [first], files)
while True:
    source = select.select([old, new], [], [])[0][0]
    data = source.recv(65536)
    if not data or source is new and b"attached" in data:
        break
    (new if source is old else old).sendall(data)
old.close()
again = meet()
print("it has gone on")
time.sleep(600)`, filepath.Join(node.StateDir, "takeover.sock")))
	between.AwaitOutput("listening")

	successor := node.Launch(rig.NeverStalls)
	between.AwaitOutput("it has gone on")
	agent.Kill()
	between.Kill()

	successor.AwaitOutput("takeover=true")
	successor.AwaitReady()
	wantBudgetOfTwo(t, a, api.URL)
}

func TestAStartDoesNotWaitForBlocksThatAreSlowToRead(t *testing.T) {
	t.Parallel()
	book, err := os.ReadFile("testdata/orders-v1.json")
	rig.Check(t, err)
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("endless.yaml", rig.Policy("endless", "/fn/endless", "local: 2, global: 2"))
	f, fifo := node.Container("/fn/endless"), filepath.Join(node.StateDir, "orders.json")
	rig.Check(t, os.MkdirAll(node.StateDir, 0o700))
	rig.Check(t, unix.Mkfifo(fifo, 0o600))

	agent := node.Start(shortStall)
	wantBudgetOfTwo(t, f, api.URL)

	rig.Check(t, os.WriteFile(fifo, book, 0o600))
	agent.AwaitOutput(`blocked" function=endless`)
	rig.Equal(t, "budget", rig.Refused(t, f.Get(api.URL, rig.NewTrace())).Budget, "blocked")
}

func TestAnExitDoesNotWaitForAFileThatNeverAnswers(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	inspection := node.Inspect("api.test")
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 2", inspection.Line))
	node.Function("/fn/a")
	before := node.State()
	agent := node.Start(append(inspection.Flags, shortStall)...)

	// The agent looks at its CA now and then. A FIFO keeps it reading, as a dead disk would.
	fifo := filepath.Join(inspection.CADir, "fifo")
	rig.Check(t, unix.Mkfifo(fifo, 0o600))
	rig.Check(t, os.Rename(fifo, inspection.CAFile))
	rig.Eventually(t, "the agent reads it", func() bool {
		writer, err := os.OpenFile(inspection.CAFile, os.O_WRONLY|unix.O_NONBLOCK, 0)
		if err == nil {
			t.Cleanup(func() { writer.Close() })
		}
		return err == nil
	})
	agent.Signal(syscall.SIGTERM)

	if result := agent.Wait(); result.Code != 1 || !strings.Contains(result.Stderr, "some work was stuck") {
		t.Errorf("it ended with %d", result.Code)
	}
	rig.Equal(t, "changes", before.Changes(node.State()), "")
}

func TestTheWatchdogIsFedByEachAgentInTurn(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	for _, name := range []string{"first", "successor"} {
		path := filepath.Join(node.Dir, name)
		systemd, err := net.ListenPacket("unixgram", path)
		rig.Check(t, err)
		t.Cleanup(func() { systemd.Close() })
		rig.Check(t, systemd.SetDeadline(time.Now().Add(rig.Patience)))
		cmd := node.Command("run")
		cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+path)

		node.LaunchCommand(cmd)

		for _, want := range []string{"READY=1", "WATCHDOG=1", "WATCHDOG=1"} {
			message := make([]byte, 100)
			n, _, err := systemd.ReadFrom(message)
			rig.Check(t, err)
			rig.Equal(t, name+"'s message", string(message[:n]), want)
		}
	}
}
