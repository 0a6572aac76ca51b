// The OpenTelemetry Collector's receiver for Splunk's HTTP Event Collector, alone.
//
//	receiver ADDRESS FILE
//
// It appends each event to the file, as a line of JSON, before it answers.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"sync"

	"github.com/open-telemetry/opentelemetry-collector-contrib/receiver/splunkhecreceiver"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/plog"
	"go.opentelemetry.io/collector/receiver/receivertest"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	file, err := os.OpenFile(os.Args[2], os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	check(err)
	var writing sync.Mutex
	lines := json.NewEncoder(file)
	keep, err := consumer.NewLogs(func(_ context.Context, logs plog.Logs) error {
		writing.Lock()
		defer writing.Unlock()
		for _, resource := range logs.ResourceLogs().All() {
			for _, scope := range resource.ScopeLogs().All() {
				for _, record := range scope.LogRecords().All() {
					check(lines.Encode(map[string]any{
						"nanoseconds": record.Timestamp(),
						"envelope":    resource.Resource().Attributes().AsRaw(),
						"event":       record.Body().AsRaw(),
					}))
				}
			}
		}
		return nil
	})
	check(err)

	factory := splunkhecreceiver.NewFactory()
	config := factory.CreateDefaultConfig()
	settings := map[string]any{"endpoint": os.Args[1], "access_token_passthrough": true}
	check(confmap.NewFromStringMap(settings).Unmarshal(config))
	receiver, err := factory.CreateLogs(context.Background(), receivertest.NewNopSettings(factory.Type()), config, keep)
	check(err)
	check(receiver.Start(context.Background(), componenttest.NewNopHost()))
	select {}
}
