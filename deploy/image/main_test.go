package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

func untar(r io.Reader) files {
	found := files{}
	archive := tar.NewReader(r)
	for header, err := archive.Next(); !errors.Is(err, io.EOF); header, err = archive.Next() {
		must(err)
		if header.Typeflag == tar.TypeReg {
			found[header.Name], err = io.ReadAll(archive)
			must(err)
		}
	}
	return found
}

func TestEachArchitectureGetsItsBinary(t *testing.T) {
	archs := []string{"amd64", "arm64"}
	var args []string
	for _, arch := range archs {
		binary := filepath.Join(t.TempDir(), "agent")
		must(os.WriteFile(binary, []byte(arch), 0o755))
		args = append(args, arch+"="+binary)
	}
	out := filepath.Join(t.TempDir(), "image.tar")
	must(build("localhost:5000/agent:v1", out, args))
	archive, err := os.ReadFile(out)
	must(err)
	layout := untar(bytes.NewReader(archive))
	blob := func(d oci.Descriptor) []byte {
		data := layout["blobs/sha256/"+d.Digest.Encoded()]
		if digest.FromBytes(data) != d.Digest || int64(len(data)) != d.Size {
			t.Fatalf("no blob matches %+v", d)
		}
		return data
	}

	var top, platforms oci.Index
	must(json.Unmarshal(layout["index.json"], &top))
	if tag := top.Manifests[0].Annotations[oci.AnnotationRefName]; tag != "v1" {
		t.Errorf("the tag is %q", tag)
	}
	must(json.Unmarshal(blob(top.Manifests[0]), &platforms))
	for i, arch := range archs {
		var manifest oci.Manifest
		var config oci.Image
		must(json.Unmarshal(blob(platforms.Manifests[i]), &manifest))
		must(json.Unmarshal(blob(manifest.Config), &config))
		layer, err := gzip.NewReader(bytes.NewReader(blob(manifest.Layers[0])))
		must(err)
		root := untar(layer)
		if platforms.Manifests[i].Platform.Architecture != arch || config.Architecture != arch || string(root["usr/local/bin/agent"]) != arch {
			t.Errorf("%s: got %+v", arch, config)
		}
		if len(root) != 2 || !x509.NewCertPool().AppendCertsFromPEM(root[rootsFile]) {
			t.Errorf("%s: want the binary and the roots, got %d files", arch, len(root))
		}
	}
}
