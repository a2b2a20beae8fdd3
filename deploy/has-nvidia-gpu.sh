#!/usr/bin/env bash
# Exits with 0 if this machine has an NVIDIA GPU, and with 1 if not.

if [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* || -e /dev/nvidiactl ]]; then exit 0; fi
# A GPU whose driver is missing or broken counts too, and shows only on the PCI bus.
for device in /sys/bus/pci/devices/*; do
  if grep -qsx 0x10de "$device/vendor" && grep -qs ^0x03 "$device/class"; then exit 0; fi
done
exit 1
