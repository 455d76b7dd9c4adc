package platform

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
)

// An Errand is what a function with Errands does for one request: it makes some
// calls, and answers once they are over.
type Errand struct {
	URL string `json:"url"`
	// Calls are made all at once, unless InTurn is set.
	Calls  int  `json:"calls"`
	InTurn bool `json:"inTurn"`
	// PassOn names headers to copy from the request to each call.
	PassOn []string `json:"passOn,omitempty"`
	// Unpooled makes a new connection for each call, through Proxy if that URL is set.
	Unpooled bool   `json:"unpooled"`
	Proxy    string `json:"proxy,omitempty"`
	// ALPN makes each call a TLS handshake that offers this protocol, and no more.
	ALPN string `json:"alpn,omitempty"`
	// Retries is how often a call is made again after a 429, as SDKs do: once its
	// Retry-After has passed, or after a short pause if it has none.
	Retries int `json:"retries"`
}

// Send has a function run an errand, in a request with these headers.
func (u *User) Send(function string, header http.Header, errand Errand) (outcome Outcome, err error) {
	body, err := json.Marshal(errand)
	if err != nil {
		return outcome, err
	}
	request, err := http.NewRequest(http.MethodPost, publicURL(function), bytes.NewReader(body))
	if err != nil {
		return outcome, err
	}
	request.Header = header
	response, err := u.client.Do(request)
	if err != nil {
		return outcome, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return outcome, fmt.Errorf("the user's own request: %s", response.Status)
	}
	err = json.NewDecoder(response.Body).Decode(&outcome.Calls)
	return outcome, err
}
