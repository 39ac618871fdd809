package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/doyen/doyen/cmd/doyen/internal/supervise"
	"github.com/doyen/doyen/gateway/client"
)

// witnessHelp is the help text on failover for lock, once and work.
const witnessHelp = "On Linux, if doyen is killed, what it holds passes on as soon as every process of its commands has exited, without waiting for --ttl.\n\n"

// maxReportDuration bounds how long a witness outlives the trees while the cluster is unreachable.
const maxReportDuration = 10 * time.Second

func (f *sessionFlags) newAppointment(g *globals) *supervise.Appointment {
	return &supervise.Appointment{Gateways: g.Gateway, Certs: g.Certs, TTL: f.TTL, Token: client.NewWitnessToken()}
}

// reportExit runs in a guardian or a witness, once the wrapper and its process trees have exited. After
// any failure the session expires by its TTL, and no process remains to receive an error.
func reportExit(appointment *supervise.Appointment) {
	ctx, cancel := context.WithTimeout(context.Background(), min(appointment.TTL, maxReportDuration))
	defer cancel()
	deadline, _ := ctx.Deadline()
	cfg := client.Config{Gateways: appointment.Gateways, Certs: appointment.Certs, TTL: appointment.TTL, Logger: slog.New(slog.DiscardHandler)}
	sdk, err := retryUntil(ctx, deadline, func() (*client.Client, error) { return client.Dial(ctx, cfg) })
	if err != nil {
		return
	}
	defer sdk.Close() // The client has no session.
	_ = sdk.ReportExit(ctx, appointment.Token)
}
