# For tests on an engine that has a way out: no container's traffic gets the machine's address.
services:
  init:
    build: { network: none }

networks:
  outside:
    driver_opts: { com.docker.network.bridge.enable_ip_masquerade: 'false' }
