package rdma

import (
	"cmp"
	"log/slog"
	"os"
	"strings"
	"sync"

	"monarch_rdma/internal/misspelt"
)

// ApplyEnvironment takes each setting whose variable, MONARCH_ and its name in
// capitals, is not blank; Debug from MONARCH_DEBUG_RDMA; and the NCCL_ variables
// that stand in for settings that are not set.
//
// A manager does this with [os.Getenv] to any settings that it is given, unless it has
// been done to them already. So call it to use other variables or none, or to change
// a field afterwards and have that win.
func (s *Settings) ApplyEnvironment(getenv func(string) string) error {
	for _, name := range SettingNames() {
		variable := misspelt.Variable(name)
		if value := getenv(variable); strings.TrimSpace(value) != "" {
			if err := s.Set(name, value); err != nil {
				return invalid("%s in the environment: %w", variable, err)
			}
		}
	}
	s.visibleGPUs = cmp.Or(getenv("CUDA_VISIBLE_DEVICES"), s.visibleGPUs)
	s.readNCCL(getenv)
	debug, err := parseBool(getenv("MONARCH_DEBUG_RDMA"), s.Debug)
	s.Debug = debug || err != nil

	var names []string
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(strings.ToUpper(name), "MONARCH_") && getenv(name) != "" {
			names = append(names, name)
		}
	}
	s.environmentApplied, s.strayVariables = true, strings.Join(misspelt.Variables(names, SettingNames()), "\n")
	return nil
}

// obeyEnvironment applies the process's variables, unless the program has applied its own.
func (s *Settings) obeyEnvironment() error {
	if s.environmentApplied {
		return nil
	}
	err := s.ApplyEnvironment(os.Getenv)
	s.environmentApplied = false // so the variables still win if these settings are edited and passed back
	return err
}

// strayWarnings is the set of warnings that this process has logged.
var strayWarnings sync.Map

func (s *Settings) warnOfStrayVariables() {
	for warning := range strings.Lines(s.strayVariables) {
		warning = strings.TrimSpace(warning)
		if _, repeated := strayWarnings.LoadOrStore(warning, true); !repeated {
			s.log(slog.LevelWarn, warning)
		}
	}
}
