package rig

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"egress-guard/userspace/cli/sandbox"
)

// Process is a program that a test started. It is killed when the test ends.
type Process struct {
	PID int

	t              testing.TB
	cmd            *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
}

// Result is how a process ended. Code is -1 after a fatal signal.
type Result struct {
	Code           int
	Stdout, Stderr string
}

func spawn(t testing.TB, cmd *exec.Cmd, host *Host, cgroup sandbox.Cgroup) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, exited: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = &p.stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.stderr
	}
	cmd.WaitDelay = Scale(5*time.Second, time.Minute) // a child of its may hold the pipes
	Check(t, sandbox.Start(cmd, host.Host, cgroup))
	p.PID = cmd.Process.Pid
	go func() {
		_ = cmd.Wait() // Wait reads the outcome from ProcessState
		close(p.exited)
	}()
	t.Cleanup(func() {
		p.Kill()
		if text := p.Stdout() + p.Stderr(); t.Failed() && text != "" {
			const keep = 8 << 10
			t.Logf("%s (pid %d) wrote:\n%s", strings.Join(cmd.Args, " "), p.PID, text[max(0, len(text)-keep):])
		}
	})
	return p
}

// Stdout returns what the process has written to its standard output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns what the process has written to its standard error so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// AwaitOutput waits until the process has written text to either stream.
func (p *Process) AwaitOutput(text string) {
	p.t.Helper()
	Eventually(p.t, "output has "+text, func() bool {
		p.t.Helper()
		running := p.Running()
		found := strings.Contains(p.Stdout(), text) || strings.Contains(p.Stderr(), text)
		if !found && !running {
			p.t.Fatalf("%s ended without writing %q", p.cmd.Args[0], text)
		}
		return found
	})
}

// Running reports whether the process has yet to exit.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Signal sends the process a signal.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	Check(p.t, p.cmd.Process.Signal(signal))
}

// Kill ends the process and its process group as kill -9 does, and waits for that.
func (p *Process) Kill() {
	if p.Running() {
		_ = syscall.Kill(-p.PID, syscall.SIGKILL)
	}
	<-p.exited
}

// Wait waits for the process to exit.
func (p *Process) Wait() Result {
	p.t.Helper()
	return p.WaitFor(Patience)
}

// WaitFor is Wait for a process that may take longer than Patience.
func (p *Process) WaitFor(limit time.Duration) Result {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(limit):
		p.t.Fatalf("%s is still running after %v", strings.Join(p.cmd.Args, " "), limit)
	}
	return Result{p.cmd.ProcessState.ExitCode(), p.Stdout(), p.Stderr()}
}

// Success waits for the process to exit with 0, and returns its standard output.
func (p *Process) Success() string {
	p.t.Helper()
	result := p.Wait()
	if result.Code != 0 {
		p.t.Fatalf("%s: %v", strings.Join(p.cmd.Args, " "), p.cmd.ProcessState)
	}
	return result.Stdout
}

// output is a buffer that may be read while it is written.
type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}
