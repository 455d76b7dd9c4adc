// Function is what the pods of the cluster test run.
//
//	function serve ADDRESS           answer the paths in serve
//	function forward ADDRESS URL     pass visitors on, as a sidecar does
//	function expect URL OUTCOME...   call URL at once, and fail on other outcomes
//
// With no arguments it only waits, and so serves as the pause container.
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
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

var client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Minute}

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	switch args := os.Args[1:]; {
	case len(args) == 0:
	case args[0] == "serve":
		go serve(args[1])
	case args[0] == "forward":
		go forward(args[1], args[2])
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
	// /loop calls its peer's /loop, and answers with how that ended.
	http.HandleFunc("/loop", func(w http.ResponseWriter, r *http.Request) {
		hops, _ := strconv.Atoi(r.FormValue("hops"))
		outcome, body := "unstopped", ""
		if hops < maxHops {
			next := fmt.Sprintf("http://%s/loop?peer=%s&hops=%d", r.FormValue("peer"), r.Host, hops+1)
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
