package platform

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"egress-guard/tests/rig"
)

// The gateway delivers to publicPort. A sidecar there passes requests on to innerPort.
const (
	publicPort = 8080
	innerPort  = 8081
)

// A Runtime is a language's server and HTTP client. The programs are in testdata.
type Runtime string

// The runtimes.
const (
	Deno   Runtime = "Deno"   // Deno.serve and supabase-js, which speaks HTTP/2 over TLS
	Node   Runtime = "Node"   // node:http and fetch
	Python Runtime = "Python" // Flask under Gunicorn, and a requests session
)

// Function is one function of a platform.
type Function struct {
	Name    string
	Runtime Runtime
	// Errands has a Deno function run errands in place of loops: see [User.Send].
	Errands bool
	// Traced has the function pass on the trace of each request, or start one.
	Traced bool
	// Node is the index of the node that it runs on.
	Node     int
	Delivery Delivery
	// Sidecar puts an nginx of the function's own between it and the gateway. The two
	// share a network namespace, in the cgroups /fn/NAME/sidecar and /fn/NAME/app.
	Sidecar bool
	// Namespace makes it a pod of that Kubernetes namespace, in the cgroup that a
	// kubelet would give it. Such a function has no sidecar.
	Namespace string
}

// Cgroup returns the path of a function's cgroup. Under a policy with no key,
// that is also the agent's name for the function.
func Cgroup(name string) string { return "/fn/" + name }

// An instance is a function that has been given a container.
type instance struct {
	Function
	container *rig.Function
	process   *rig.Process
}

func (p *Platform) place(f Function) *instance {
	p.t.Helper()
	cgroup := Cgroup(f.Name)
	switch {
	case f.Namespace != "":
		cgroup = podCgroup(len(p.instances))
	case f.Sidecar:
		cgroup += "/app"
	}
	return &instance{Function: f, container: p.Nodes[f.Node].Container(cgroup)}
}

// startFunctions starts each function, trusting the certificates in the files of roots.
func (p *Platform) startFunctions(roots []string) {
	p.t.Helper()
	dir := p.stage(roots)
	for _, f := range p.instances {
		port := publicPort
		if f.Sidecar {
			port = innerPort
			inward := route{Name: f.Name, Address: fmt.Sprint("127.0.0.1:", port)}
			sidecar := f.container.Sibling(Cgroup(f.Name) + "/sidecar")
			p.startNginx(sidecar.Spawn, nginxSettings{Port: publicPort, Routes: []route{inward}})
		}
		f.process = f.container.Spawn(f.command(dir, port))
	}
	for _, f := range p.instances {
		f.process.AwaitOutput("listening")
	}
}

// stage makes the directory in which the functions run.
func (p *Platform) stage(roots []string) (dir string) {
	p.t.Helper()
	dir = p.t.TempDir()
	rig.Check(p.t, os.CopyFS(dir, os.DirFS("testdata")))
	rig.Check(p.t, os.Symlink(p.npmPackages("platform"), filepath.Join(dir, "node_modules")))
	p.write(dir, "hosts", fmt.Appendf(nil, "127.0.0.1 localhost\n%s %s %s\n", p.gateway.IP, gatewayName, inspectedName))
	var certificates [][]byte
	for _, file := range roots {
		certificates = append(certificates, p.read(file))
	}
	p.write(dir, "roots.pem", certificates...)
	return dir
}

// npmPackages returns where scripts/install-tools.sh has put a set of them.
func (p *Platform) npmPackages(set string) string {
	p.t.Helper()
	cache := os.Getenv("EGRESS_GUARD_CACHE")
	if cache == "" {
		base, err := os.UserCacheDir()
		rig.Check(p.t, err)
		cache = filepath.Join(base, "egress-guard")
	}
	packages := filepath.Join(cache, "npm", set, "node_modules")
	if _, err := os.Stat(packages); err != nil {
		p.t.Fatalf("%v: run scripts/install-tools.sh platform", err)
	}
	return packages
}

// command runs the function with a hosts file of its own, in a private mount
// namespace. It inherits no proxy, trust or telemetry settings.
func (f Function) command(dir string, port int) *exec.Cmd {
	cmd := exec.Command("unshare", "--mount", "--propagation", "private", "sh", "-c", `mount --no-mtab --bind hosts /etc/hosts && exec "$@"`, "sh")
	cmd.Dir = dir
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, fmt.Sprint("PORT=", port)}
	roots := filepath.Join(dir, "roots.pem")
	switch f.Runtime {
	case Deno:
		program := "function.ts"
		if f.Errands {
			program = "errands.ts"
		}
		cmd.Args = append(cmd.Args, "deno", "run", "--allow-all", "--cached-only", "--no-lock", program)
		cmd.Env = append(cmd.Env, "DENO_CERT="+roots, "DENO_NO_UPDATE_CHECK=1", "DENO_DIR="+filepath.Join(dir, "deno-"+f.Name))
		if f.Traced {
			// Nothing listens at the endpoint, so no export becomes a request.
			cmd.Env = append(cmd.Env, "OTEL_DENO=true", "OTEL_DENO_CONSOLE=ignore", "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318")
		}
	case Node:
		cmd.Args = append(cmd.Args, "node", "function.cjs")
		cmd.Env = append(cmd.Env, "NODE_EXTRA_CA_CERTS="+roots)
		if f.Traced {
			cmd.Env = append(cmd.Env, "NODE_OPTIONS=--require ./tracing.cjs")
		}
	case Python:
		// Debian's Python has the packages. A loop that waits needs a thread for each hop.
		cmd.Args = append(cmd.Args, "/usr/bin/python3", "-m", "gunicorn", fmt.Sprint("--bind=0.0.0.0:", port),
			"--threads=200", "--keep-alive=3600", "--timeout=0", "function:app")
		cmd.Env = append(cmd.Env, "REQUESTS_CA_BUNDLE="+roots)
		if f.Traced {
			cmd.Env = append(cmd.Env, "TRACING=1")
		}
	}
	return cmd
}

func (p *Platform) instance(name string) *instance {
	for _, f := range p.instances {
		if f.Name == name {
			return f
		}
	}
	panic("the platform has no function " + name)
}
