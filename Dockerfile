# For those who have Docker. `make image` builds the like without it.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=devel
ARG COMMIT=unknown
RUN GOARCH=$TARGETARCH make build VERSION=$VERSION COMMIT=$COMMIT

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/bin/egress-guard /usr/local/bin/
ENV PATH=/usr/local/bin
ENTRYPOINT ["egress-guard"]
