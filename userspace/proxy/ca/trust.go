package ca

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
)

// trustSettings name a file of certificates for the common clients to trust.
var trustSettings = []struct {
	name string
	// replaces says that the client then stops trusting the public roots.
	replaces bool
}{
	{"NODE_EXTRA_CA_CERTS", false},
	{"DENO_CERT", false},
	{"SSL_CERT_FILE", true},
	{"REQUESTS_CA_BUNDLE", true},
	{"CURL_CA_BUNDLE", true},
}

// systemBundles are where distributions keep the public roots.
var systemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt",
	"/etc/pki/tls/certs/ca-bundle.crt",
	"/etc/ssl/ca-bundle.pem",
	"/etc/ssl/cert.pem",
}

// Trust returns environ with the settings that make clients trust cert, in PEM,
// beside all that they trusted before. The files are written to dir. They are
// named by their content, so no running command sees its file change.
func Trust(environ []string, cert, dir string) ([]string, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	roots := firstReadable(append([]string{lookup(environ, "SSL_CERT_FILE")}, systemBundles...))
	trusting := slices.Clone(environ)
	for _, setting := range trustSettings {
		bundle := firstReadable([]string{lookup(environ, setting.name)})
		if bundle == "" && setting.replaces {
			bundle = roots
		}
		if !strings.Contains(bundle, cert) {
			bundle += "\n" + cert
		}
		sum := sha256.Sum256([]byte(bundle))
		path := filepath.Join(dir, fmt.Sprintf("%x.crt", sum[:8]))
		if err := renameio.WriteFile(path, []byte(bundle), 0o644, renameio.WithTempDir(dir)); err != nil {
			return nil, err
		}
		prefix := setting.name + "="
		trusting = slices.DeleteFunc(trusting, func(entry string) bool { return strings.HasPrefix(entry, prefix) })
		trusting = append(trusting, prefix+path)
	}
	return trusting, nil
}

func lookup(environ []string, name string) string {
	for _, entry := range environ {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// firstReadable returns the text of the first file that can be read, or "".
func firstReadable(paths []string) string {
	for _, path := range paths {
		if text, err := os.ReadFile(path); err == nil {
			return string(text)
		}
	}
	return ""
}
