// Command app uses the SDK from a separate module. It acquires a lock and prints the epoch.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/doyen/doyen/gateway/client"
)

func main() {
	c, err := client.Dial(context.Background(), client.Config{Gateways: os.Args[1:]})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	lease, err := c.Lock(context.Background(), "job")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(lease.Epoch())
}
