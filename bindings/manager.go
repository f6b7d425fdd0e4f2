package bindings

import (
	"log/slog"
	"runtime"
	"time"

	"monarch_rdma/internal/misspelt"
	"monarch_rdma/internal/transport"
	"monarch_rdma/pkg/rdma"
)

// manager starts with no variables, since Go's copy of the environment may be
// stale. Python passes them to Configure.
var manager = func() *rdma.Manager {
	var s rdma.Settings
	_ = s.ApplyEnvironment(func(string) string { return "" })
	m, _ := rdma.NewManager(s) // the defaults are valid
	return m
}()

func init() {
	// A call from Python needs a P, and threads in long copies keep theirs for
	// milliseconds. With some to spare it never waits for one.
	runtime.GOMAXPROCS(min(2*transport.Cores+8, 64))
	// The first timer opens descriptors, and Go aborts if by then there are none left.
	time.AfterFunc(time.Hour, func() {}).Stop()
	slog.SetDefault(slog.New(logForwarder{}))
}

// Configure applies settings and then environment variables, all or none. Each is an object of strings.
func Configure(settings, environment string) (int64, error) {
	return nothing(func() error {
		changes, err := parse[map[string]string](settings)
		if err != nil {
			return err
		}
		variables, err := parse[map[string]string](environment)
		if err != nil {
			return err
		}
		s := manager.Settings()
		for name, text := range changes {
			if err := s.Set(name, text); err != nil {
				return err
			}
		}
		if err := s.ApplyEnvironment(func(name string) string { return variables[name] }); err != nil {
			return err
		}
		return manager.Configure(s)
	})
}

// StrayVariables takes names of variables, and returns a warning for each that only looks like a setting.
func StrayVariables(names string) (string, error) {
	return document(func() (any, error) {
		all, err := parse[[]string](names)
		return append([]string{}, misspelt.Variables(all, rdma.SettingNames())...), err
	})
}

// Backend returns "ibverbs", "tcp" or "none".
func Backend() (string, error) {
	return document(func() (any, error) { return manager.Backend(), nil })
}

// IbverbsAvailable returns 1 or 0.
func IbverbsAvailable() (int64, error) {
	return number(func() (int64, error) { return flag(manager.IbverbsAvailable()), nil })
}

// Stats returns [rdma.Stats].
func Stats() (string, error) { return document(func() (any, error) { return manager.Stats(), nil }) }

// InFlight returns a list of [rdma.Activity].
func InFlight() (string, error) {
	return document(func() (any, error) { return append([]rdma.Activity{}, manager.InFlight()...), nil })
}
