// Store keeps one value for each resource in SQLite, and rejects a write with a stale epoch, even
// after a restart. It only compares epochs, and never connects to the cluster.
//
//	go run .
//	curl 127.0.0.1:7480 -d VALUE -H 'Doyen-Resource: invoice' -H 'Doyen-Epoch: 7'
//	curl 127.0.0.1:7480/invoice
//
// It is a separate module, so that Doyen depends on no database driver.
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	_ "modernc.org/sqlite"

	"github.com/doyen/doyen/gateway/fence"
)

const maxValueBytes = 4096

type store struct{ db *sql.DB }

func main() {
	addr := flag.String("listen", "127.0.0.1:7480", "the HTTP listen address")
	path := flag.String("database", "store.db", "the SQLite file for values and epochs")
	flag.Parse()
	db, err := sql.Open("sqlite", *path+"?_pragma=busy_timeout(10000)")
	if err != nil {
		log.Fatal(err)
	}
	epochs := fence.SQLite(db)
	if err := epochs.CreateTable(context.Background()); err != nil {
		log.Fatal(err)
	}
	if _, err := db.Exec("CREATE TABLE IF NOT EXISTS entries (resource TEXT PRIMARY KEY, value TEXT NOT NULL)"); err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", *addr)
	if err != nil {
		log.Fatalf("%v; pass another -listen address", err)
	}
	fmt.Println("The store is at", listener.Addr())

	s, guard := store{db}, fence.Guard{Store: epochs}
	mux := http.NewServeMux()
	mux.Handle("POST /{$}", guard.Middleware(http.HandlerFunc(s.handleWrite)))
	mux.HandleFunc("GET /{resource...}", s.handleRead)
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second}
	log.Fatal(server.Serve(listener))
}

// handleWrite runs only with a token that the guard has accepted. The key is token.Resource, so a
// lease on one resource cannot change another.
func (s *store) handleWrite(w http.ResponseWriter, r *http.Request) {
	value, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxValueBytes))
	if err != nil {
		http.Error(w, fmt.Sprintf("%v; send at most %d bytes", err, maxValueBytes), http.StatusBadRequest)
		return
	}
	token, _ := fence.FromContext(r.Context())
	if _, err := s.db.Exec("REPLACE INTO entries VALUES (?, ?)", token.Resource, string(value)); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	fmt.Fprintf(w, "stored %q at epoch %d\n", value, token.Epoch)
}

func (s *store) handleRead(w http.ResponseWriter, r *http.Request) {
	var value string
	switch err := s.db.QueryRow("SELECT value FROM entries WHERE resource = ?", r.PathValue("resource")).Scan(&value); {
	case errors.Is(err, sql.ErrNoRows):
		http.Error(w, "nothing has been stored for that resource", http.StatusNotFound)
	case err != nil:
		http.Error(w, err.Error(), http.StatusInternalServerError)
	default:
		fmt.Fprintf(w, "the value is %q\n", value)
	}
}
