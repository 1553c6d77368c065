"""The machine-code route: gives each kernel of an sm_90 cubin a second body, with probes."""
