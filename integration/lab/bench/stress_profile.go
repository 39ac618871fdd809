//go:build linux

package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"sync"
)

// startProfiling profiles every running process for floodDuration, if --profile is set. The returned
// function waits for the profiles, and adds the servers' logs and metrics.
func (r *stressRun) startProfiling(phase string) (finish func()) {
	if r.command.Profile == "" {
		return func() {}
	}
	directory := filepath.Join(r.command.Profile, fmt.Sprintf("%s-scale%g-%s", r.name, r.scale, phase))
	r.requireNoError(os.MkdirAll(directory, 0o755))
	download := func(fileName, url string) {
		ctx, cancel := context.WithTimeout(r.ctx, r.timing.floodDuration+controlTimeout)
		defer cancel()
		body, err := fetchBody(ctx, r.httpClient, http.MethodGet, url, nil)
		if err != nil {
			slog.Info("skipped a file, as expected if the fault killed its process", "file", fileName, "cause", err)
			return
		}
		r.requireNoError(os.WriteFile(filepath.Join(directory, fileName), body, 0o644))
	}
	addrsByName := make(map[string]string)
	for _, server := range r.servers {
		addrsByName[server.Name] = server.Metrics
	}
	for i, p := range r.loads {
		if !p.isClosed {
			addrsByName[fmt.Sprint(p.spec.Kind, i)] = p.spec.ControlAddr
		}
	}
	var downloads sync.WaitGroup
	r.Cleanup(downloads.Wait)
	for name, addr := range addrsByName {
		downloads.Go(func() {
			download(name+"-cpu.prof", buildCPUProfileURL(addr, r.timing.floodDuration))
			download(name+"-heap.prof", "http://"+addr+"/debug/pprof/heap")
		})
	}
	return func() {
		downloads.Wait()
		for _, server := range r.servers {
			download(server.Name+"-metrics.txt", "http://"+server.Metrics+"/metrics")
			r.requireNoError(os.WriteFile(filepath.Join(directory, server.Name+".log"), []byte(server.Stderr()), 0o644))
		}
	}
}
