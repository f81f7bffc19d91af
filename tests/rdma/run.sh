#!/usr/bin/env bash
# `./run rdma`: boots Debian's kernel in QEMU, with Soft-RoCE and no network card, and runs the tests
# of the rdma transport there. The guest sees this machine's files, and cannot change them.
set -euo pipefail
cd "$(dirname "$0")/../.."
guest=$PWD/build/rdma-guest

fetch_kernel() {
  local package
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
  mkdir -p "$guest/download"
  (cd "$guest/download" && apt-get -qq download "$package" 2>/dev/null)
  dpkg-deb -x "$guest"/download/*.deb "$guest/download/files"
  mv "$guest/download/files" "$guest/kernel"
  rm -r "$guest/download"
}

# make_initramfs COMMAND...
make_initramfs() {
  local root=$guest/initramfs release module
  release=$(ls "$guest/kernel/lib/modules")
  depmod -b "$guest/kernel" "$release"
  rm -rf "$root"
  mkdir -p "$root"/{bin,host,modules}
  cp /bin/busybox "$root/bin/"
  cp tests/rdma/init.sh "$root/init"
  for module in virtio_pci 9pnet_virtio 9p crc32_generic ib_uverbs rdma_rxe dummy; do
    modprobe -d "$guest/kernel" -S "$release" --show-depends $module
  done | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
    cp "$module" "$root/modules/"
    basename "$module" >>"$root/modules/order"
  done
  printf 'cd %q && exec' "$PWD" >"$root/command"
  printf ' %q' "$@" >>"$root/command"
  (cd "$root" && find . | cpio --quiet -o -H newc) >"$guest/initramfs.cpio"
}

[[ -d $guest/kernel ]] || fetch_kernel
suite='RdmaLink.*:RdmaChoice.With*:Each/Transports.*rdma*:Each/FanOutOver.*rdma_cpu*'
# The system's driver for Soft-RoCE must register with the libibverbs in NIXL's wheel.
mkdir -p "$guest/lib"
ln -sf "$PWD"/.venv/lib/python*/site-packages/nixl_cu13.libs/libibverbs-* "$guest/lib/libibverbs.so.1"
make_initramfs env LD_LIBRARY_PATH="$guest/lib:/usr/lib/x86_64-linux-gnu/libibverbs" \
  build/tests/weightsync_tests --gtest_color=no "--gtest_filter=$suite" "$@"
timeout --foreground 1800 qemu-system-x86_64 -accel tcg -cpu max,-avx2,-avx -smp 2 -m 4G -nic none \
  -nographic -monitor none -no-reboot -kernel "$guest"/kernel/boot/vmlinuz-* \
  -initrd "$guest/initramfs.cpio" -append 'console=ttyS0 quiet panic=-1' \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  </dev/null | sed -un 's/\r//; /^The guest has started/,$p' | tee "$guest/log"
grep -qx 'The tests have passed over Soft-RoCE' "$guest/log"
