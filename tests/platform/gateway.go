package platform

import (
	"bytes"
	"os/exec"
	"text/template"

	"egress-guard/tests/rig"
)

const (
	gatewayCgroup = "/gateway"
	// Both names lead to the gateway.
	gatewayName   = "gateway.test"
	inspectedName = "inspected.test"
)

// A Transport is a way to reach the gateway. Its value is the gateway's URL.
type Transport string

// The transports. Functions keep their connections open on each of them.
const (
	HTTP           Transport = "http://" + gatewayName
	HTTPS          Transport = "https://" + gatewayName
	InspectedHTTPS Transport = "https://" + inspectedName
)

// Inspect is the line that a policy needs for [InspectedHTTPS].
const Inspect = "tls: {inspect: [" + inspectedName + "]}"

// A Delivery is a way in which the gateway passes requests to a function.
type Delivery string

// The deliveries. The zero value is Buffered.
const (
	// Buffered takes in a whole request, and sends it on a kept-alive connection.
	Buffered Delivery = "buffered"
	// Streamed sends a body on while it is still coming in.
	Streamed Delivery = "streamed"
	// OneShot is nginx's default: HTTP/1.0, on a new connection each time.
	OneShot Delivery = "one-shot"
)

// nginxSettings fills in testdata/nginx.conf.
type nginxSettings struct {
	Port              int
	CertFile, KeyFile string
	Routes            []route
}

type route struct {
	Name, Address string
	Delivery      Delivery
}

func (p *Platform) startGateway(onNode bool) {
	p.t.Helper()
	settings := nginxSettings{Port: 80}
	settings.CertFile, settings.KeyFile = p.issuer.Files(p.issuer.Issue(gatewayName, inspectedName))
	for _, f := range p.instances {
		settings.Routes = append(settings.Routes, route{f.Name, f.container.Host.Addr(publicPort), f.Delivery})
	}
	if onNode {
		container := p.Nodes[0].Container(gatewayCgroup)
		p.gateway = container.Host
		p.startNginx(container.Spawn, settings)
	} else {
		p.gateway = p.network.Remote()
		p.startNginx(p.gateway.Spawn, settings)
	}
}

func (p *Platform) startNginx(spawn func(*exec.Cmd) *rig.Process, settings nginxSettings) {
	p.t.Helper()
	form, err := template.ParseFiles("testdata/nginx.conf")
	rig.Check(p.t, err)
	var text bytes.Buffer
	rig.Check(p.t, form.Execute(&text, settings))
	dir := p.t.TempDir()
	nginx := spawn(exec.Command("nginx", "-e", "stderr", "-p", dir, "-c", p.write(dir, "nginx.conf", text.Bytes())))
	nginx.AwaitOutput("getrlimit") // It says this once it listens.
}
