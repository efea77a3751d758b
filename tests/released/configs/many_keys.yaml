commands:
- "echo 'caf\xE9\t\u201Cdone\u201D'\n//server/share"
compute_environment: LOCAL_MACHINE
debug: false
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
machine_rank: 0
mixed_precision: 'no'
num_machines: '2:4'
num_processes: 1
rdzv_backend: static
use_cpu: false
