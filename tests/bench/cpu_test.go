//go:build bench

package bench

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// cpus says where each party runs.
type cpus struct{ proxy, load, origin int }

// The placements that have a name. Apart takes the first three CPUs; where there
// are only two, load and origin share one.
const (
	oneCore = "one-core"
	apart   = "apart"
)

// shared reports whether all parties run on one core.
func (c cpus) shared() bool { return c.proxy == c.load && c.load == c.origin }

func chooseCPUs(t *testing.T, placement string) (c cpus) {
	if placement != oneCore && placement != apart {
		if _, err := fmt.Sscanf(placement, "%d,%d,%d", &c.proxy, &c.load, &c.origin); err != nil {
			t.Fatalf("-placement takes %s, %s, or three numbers such as 0,1,1: %v", oneCore, apart, err)
		}
		return c
	}
	var allowed unix.CPUSet
	rig.Check(t, unix.SchedGetaffinity(0, &allowed))
	var ids []int
	for id := 0; len(ids) < allowed.Count(); id++ {
		if allowed.IsSet(id) {
			ids = append(ids, id)
		}
	}
	last := len(ids) - 1
	if placement == oneCore {
		return cpus{ids[last], ids[last], ids[last]}
	}
	return cpus{ids[0], ids[min(1, last)], ids[min(2, last)]}
}

// pinSelf moves the benchmark, and all that it starts, to the load's CPU.
func (c cpus) pinSelf(t *testing.T) {
	out, err := exec.Command("taskset", "-a", "-p", "-c", strconv.Itoa(c.load), strconv.Itoa(os.Getpid())).CombinedOutput()
	if err != nil {
		t.Fatalf("taskset: %v: %s", err, out)
	}
}

// pinned returns a command that runs cmd on one CPU.
func pinned(cpu int, cmd *exec.Cmd) *exec.Cmd {
	wrapper := exec.Command("taskset", append([]string{"-c", strconv.Itoa(cpu)}, cmd.Args...)...)
	wrapper.Env = cmd.Env
	return wrapper
}

// busy runs work, and returns for how many seconds the proxy's CPU and the load's were not
// idle meanwhile.
func (b *bench) busy(work func()) (proxy, load float64) {
	proxyIdle, loadIdle, began := b.idle(b.cpus.proxy), b.idle(b.cpus.load), time.Now()
	work()
	elapsed := time.Since(began).Seconds()
	return elapsed - (b.idle(b.cpus.proxy) - proxyIdle), elapsed - (b.idle(b.cpus.load) - loadIdle)
}

// idle returns how many seconds a CPU has been idle since boot.
func (b *bench) idle(cpu int) float64 {
	stat, err := os.ReadFile("/proc/stat")
	rig.Check(b.t, err)
	_, line, _ := strings.Cut(string(stat), fmt.Sprintf("\ncpu%d ", cpu))
	var user, nice, system, idle, iowait float64
	_, err = fmt.Sscan(line, &user, &nice, &system, &idle, &iowait)
	rig.Check(b.t, err)
	const ticksPerSecond = 100
	return (idle + iowait) / ticksPerSecond
}

// setting describes the machine, the programs and the flags of this run.
func (b *bench) setting() string {
	find := func(pattern string, command ...string) string {
		out, _ := exec.Command(command[0], command[1:]...).CombinedOutput()
		if match := regexp.MustCompile(pattern).FindSubmatch(out); match != nil {
			return string(match[1])
		}
		return "unknown"
	}
	return fmt.Sprintf("%s\n%s, Linux %s; HAProxy %s, nginx %s.\nProxy on CPU %d, load on %d, origin on %d. "+
		"Medians of %d rounds of %d s; a ratio is the median of the rounds' ratios; ± is half the range.",
		rig.Binary(b.t), find(`model name\s*: (.*)`, "cat", "/proc/cpuinfo"), find(`([\d.]+)`, "uname", "-r"),
		find(`version ([\d.]+)`, "haproxy", "-v"), find(`nginx/([\d.]+)`, "nginx", "-v"),
		b.cpus.proxy, b.cpus.load, b.cpus.origin, *roundsFlag, *secondsFlag)
}
