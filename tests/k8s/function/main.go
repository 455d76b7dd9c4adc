// Function is what the pods of the cluster test run.
//
//	function serve ADDRESS           answer the paths in serve
//	function forward ADDRESS URL     pass visitors on, as a sidecar does
//	function gateway ADDRESS HTTPS   serve, and pass each request to HTTPS on to its ?to=
//	function expect URL OUTCOME...   call URL at once, and fail on other outcomes
package main

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"
)

// maxHops ends a loop that nothing else stops.
const maxHops = 40

var client = &http.Client{
	Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}},
	Timeout:   time.Minute,
}

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	switch args := os.Args[1:]; args[0] {
	case "serve":
		go serve(args[1])
	case "forward":
		go forward(args[1], args[2])
	case "gateway":
		gateway(args[2])
		go serve(args[1])
	default:
		for i, want := range args[2:] {
			if got, _ := call(args[1], ""); got != want {
				log.Fatalf("call %d: got %s, want %s", i+1, got, want)
			}
		}
		return
	}
	<-stop
}

func serve(address string) {
	http.HandleFunc("/ok", func(http.ResponseWriter, *http.Request) {})
	// /call makes one request, and answers with its outcome.
	http.HandleFunc("/call", func(w http.ResponseWriter, r *http.Request) {
		outcome, _ := call(r.FormValue("url"), r.Header.Get("Traceparent"))
		io.WriteString(w, outcome)
	})
	// /loop calls its peer's /loop, and answers with how that ended. With via,
	// the calls go through that gateway.
	http.HandleFunc("/loop", func(w http.ResponseWriter, r *http.Request) {
		hops, _ := strconv.Atoi(r.FormValue("hops"))
		outcome, body := "unstopped", ""
		if hops < maxHops {
			peer, via := r.FormValue("peer"), r.FormValue("via")
			next := fmt.Sprintf("http://%s/loop?peer=%s&hops=%d", peer, r.Host, hops+1)
			if via != "" {
				next = fmt.Sprintf("https://%s/loop?peer=%s&hops=%d&via=%[1]s&to=%[4]s", via, r.Host, hops+1, peer)
			}
			outcome, body = call(next, r.Header.Get("Traceparent"))
		}
		if outcome != "200" {
			body = fmt.Sprintf("%s after %d hops", outcome, hops)
		}
		io.WriteString(w, body)
	})
	log.Fatal(http.ListenAndServe(address, nil))
}

func forward(address, target string) {
	to, err := url.Parse(target)
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(http.ListenAndServe(address, httputil.NewSingleHostReverseProxy(to)))
}

func gateway(address string) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		log.Fatal(err)
	}
	proxy := &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(&url.URL{Scheme: "http", Host: r.In.URL.Query().Get("to")})
	}}
	(&httptest.Server{Listener: listener, Config: &http.Server{Handler: proxy}}).StartTLS()
}

// call makes a request on a new connection. Its outcome is the status, or the error.
func call(target, traceparent string) (outcome, body string) {
	request, err := http.NewRequest(http.MethodGet, target, nil)
	if err != nil {
		return err.Error(), ""
	}
	if traceparent != "" {
		request.Header.Set("Traceparent", traceparent)
	}
	response, err := client.Do(request)
	if err != nil {
		return err.Error(), ""
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	if err != nil {
		return err.Error(), ""
	}
	return strconv.Itoa(response.StatusCode), string(data)
}
