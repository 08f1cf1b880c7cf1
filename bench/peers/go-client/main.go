// Agents that know only net/http and the .proto files. Each directory argument is one agent's
// credentials. If it also holds a file "items" (an encoded Record with nothing but items), the agent
// sends those packages, and otherwise two of its own. Each acknowledgement is printed as a JSON line.
package main

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"client/event"
	"client/ingest"
	"client/inventory"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
)

type acknowledgement struct {
	RecordID string  `json:"record_id"`
	Seconds  float64 `json:"seconds"` // From the first attempt, so with the handshake and every wait.
	Ended    float64 `json:"ended"`   // Since all agents were let go.
	Attempts int     `json:"attempts"`
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func connect(directory string) *http.Client {
	in := func(name string) string { return filepath.Join(directory, name) }
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(in("ca.crt"))))
	config := &tls.Config{
		Certificates: []tls.Certificate{must(tls.LoadX509KeyPair(in("agent.crt"), in("agent.key")))},
		RootCAs:      roots,
		MinVersion:   tls.VersionTLS13,
	}
	return &http.Client{Transport: &http.Transport{TLSClientConfig: config}, Timeout: time.Minute}
}

func encode(id string, at int64, items []byte) []byte {
	record := &inventory.Record{
		RecordId:      id,
		SchemaVersion: 1,
		Kind:          inventory.Kind_KIND_PACKAGE,
		Mode:          inventory.Mode_MODE_SNAPSHOT,
		CollectedAt:   &timestamppb.Timestamp{Seconds: at},
		Collection:    &event.Collection{Collector: "go-client"},
	}
	if items != nil {
		record.ProtoReflect().SetUnknown(items) // Copied as they are, so the agents cost little CPU.
	} else {
		for _, each := range []*inventory.Package{
			{Name: "curl", Version: "7.88.1-10", Architecture: "amd64", Manager: "dpkg"},
			{Name: "vim", Version: "2:9.0.1378-2", Architecture: "amd64", Manager: "dpkg"},
		} {
			record.Items = append(record.Items, &inventory.Item{Body: &inventory.Item_Package{Package: each}})
		}
	}
	batch := &inventory.RecordBatch{BatchId: id, ProtocolVersion: 1, Records: []*inventory.Record{record}}
	return must(proto.Marshal(batch))
}

// send returns how many seconds to wait before trying again, or 0 once the batch is acknowledged.
func send(client *http.Client, url string, body []byte) int {
	response, err := client.Post(url+"/v1/inventory", "application/x-protobuf", bytes.NewReader(body))
	if err != nil {
		return 1
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err != nil {
		return 1
	}
	if seconds, err := strconv.Atoi(response.Header.Get("Retry-After")); err == nil {
		return seconds
	}
	var ack ingest.BatchAck
	if response.StatusCode != 200 || proto.Unmarshal(answer, &ack) != nil ||
		!ack.Accepted || !ack.Durable || ack.Received != 1 {
		log.Fatalf("not acknowledged: %s %q", response.Status, answer)
	}
	return 0
}

func main() {
	url := flag.String("gateway", "https://127.0.0.1:8443", "the gateway's URL")
	scans := flag.Int64("scans", 1, "how many scans each agent sends, dated a second apart")
	first := flag.Int64("at", time.Now().Unix(), "the date of the first, in Unix seconds")
	flag.Parse()

	var agents sync.WaitGroup
	var started time.Time
	letGo := make(chan struct{})
	for _, directory := range flag.Args() {
		client := connect(directory)
		items, _ := os.ReadFile(filepath.Join(directory, "items"))
		agents.Go(func() {
			<-letGo
			for at := *first; at < *first+*scans; at++ {
				id := fmt.Sprintf("%s-%d", filepath.Base(directory), at)
				body, began, attempts := encode(id, at, items), time.Now(), 1
				for wait := send(client, *url, body); wait > 0; wait = send(client, *url, body) {
					if attempts++; attempts > 100 {
						log.Fatalf("gave up on %s", id)
					}
					time.Sleep(time.Duration(wait)*time.Second + rand.N(time.Second/2))
				}
				line := acknowledgement{id, time.Since(began).Seconds(), time.Since(started).Seconds(), attempts}
				fmt.Println(string(must(json.Marshal(line))))
			}
		})
	}
	started = time.Now()
	close(letGo)
	agents.Wait()
}
