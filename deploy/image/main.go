// Image packs static binaries into an OCI archive, with no container engine.
//
//	go run ./deploy/image -name localhost/egress-guard:devel -out image.tar amd64=bin/egress-guard
//
// Each argument is an architecture and its binary. The image holds that binary,
// the public CA roots and nothing else. The same input gives the same bytes.
package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"encoding/pem"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	// The hash behind digest.FromBytes.
	_ "crypto/sha256"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/crypto/x509roots/fallback/bundle"
)

const (
	binDir    = "usr/local/bin"
	rootsFile = "etc/ssl/certs/ca-certificates.crt"
)

var schema = specs.Versioned{SchemaVersion: 2}

func main() {
	name := flag.String("name", "", "the image's `repository:tag`")
	out := flag.String("out", "", "the `file` to write")
	flag.Parse()
	if err := build(*name, *out, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func build(name, out string, binaries []string) error {
	_, tag, _ := strings.Cut(path.Base(name), ":")
	if tag == "" || out == "" || len(binaries) == 0 {
		return errors.New("usage: image -name REPOSITORY:TAG -out FILE ARCH=BINARY")
	}
	layout := files{}
	platforms := oci.Index{Versioned: schema, MediaType: oci.MediaTypeImageIndex}
	for _, arg := range binaries {
		arch, file, _ := strings.Cut(arg, "=")
		binary, err := os.ReadFile(file)
		if err != nil {
			return fmt.Errorf("%s: %w", arg, err)
		}
		platforms.Manifests = append(platforms.Manifests, layout.addImage(arch, path.Base(file), binary))
	}
	image := layout.addBlob(oci.MediaTypeImageIndex, encode(platforms))
	image.Annotations = map[string]string{oci.AnnotationRefName: tag, "io.containerd.image.name": name}
	layout[oci.ImageIndexFile] = encode(oci.Index{Versioned: schema, MediaType: oci.MediaTypeImageIndex, Manifests: []oci.Descriptor{image}})
	layout[oci.ImageLayoutFile] = encode(oci.ImageLayout{Version: oci.ImageLayoutVersion})
	return os.WriteFile(out, layout.tar(), 0o644)
}

// files are contents by path. A path that ends in a slash is a directory.
type files map[string][]byte

func (f files) addImage(arch, program string, binary []byte) oci.Descriptor {
	layer := files{binDir + "/" + program: binary, rootsFile: publicRoots()}.tar()
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	_, err := zipper.Write(layer)
	must(errors.Join(err, zipper.Close()))

	platform := oci.Platform{OS: "linux", Architecture: arch}
	config := oci.Image{
		Platform: platform,
		Config:   oci.ImageConfig{Entrypoint: []string{program}, Env: []string{"PATH=/" + binDir}},
		RootFS:   oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromBytes(layer)}},
	}
	manifest := f.addBlob(oci.MediaTypeImageManifest, encode(oci.Manifest{
		Versioned: schema,
		MediaType: oci.MediaTypeImageManifest,
		Config:    f.addBlob(oci.MediaTypeImageConfig, encode(config)),
		Layers:    []oci.Descriptor{f.addBlob(oci.MediaTypeImageLayerGzip, zipped.Bytes())},
	}))
	manifest.Platform = &platform
	return manifest
}

func (f files) addBlob(mediaType string, data []byte) oci.Descriptor {
	sum := digest.FromBytes(data)
	f[path.Join(oci.ImageBlobsDir, sum.Algorithm().String(), sum.Encoded())] = data
	return oci.Descriptor{MediaType: mediaType, Digest: sum, Size: int64(len(data))}
}

func (f files) tar() []byte {
	all := maps.Clone(f)
	for name := range f {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			all[dir+"/"] = nil
		}
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		header := &tar.Header{Name: name, Size: int64(len(all[name])), Mode: 0o644}
		if strings.HasSuffix(name, "/") || path.Dir(name) == binDir {
			header.Mode = 0o755
		}
		must(w.WriteHeader(header))
		_, err := w.Write(all[name])
		must(err)
	}
	must(w.Close())
	return archive.Bytes()
}

// publicRoots are Mozilla's, and never this machine's, which may trust private ones.
func publicRoots() []byte {
	var roots []byte
	for root := range bundle.Roots() {
		if root.Constraint == nil { // PEM cannot say that a root is trusted only in part
			roots = append(roots, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Certificate})...)
		}
	}
	return roots
}

func encode(value any) []byte {
	data, err := json.Marshal(value)
	must(err)
	return data
}

// must is for writes to memory, which fail only through a bug here.
func must(err error) {
	if err != nil {
		panic(err)
	}
}
