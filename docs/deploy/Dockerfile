# From the root of a checkout: docker build -f docs/deploy/Dockerfile -t doyen .
FROM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd cmd
COPY core core
COPY edge edge
COPY gateway gateway
COPY proto proto
ARG VERSION=dev
RUN CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X github.com/doyen/doyen/cmd/internal/build.Version=$VERSION" -o out/ ./cmd/doyen ./cmd/doyen-core ./cmd/doyen-edge

# BusyBox gives health checks a wget, and `doyen lock` a shell.
FROM busybox:1.37
COPY --from=build /src/out/ /usr/local/bin/
# A new volume copies this mode, so a core may run as whoever owns its credentials.
RUN mkdir -m 1777 /data
USER 65532:65532
CMD ["doyen", "--help"]
