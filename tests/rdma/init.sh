#!/bin/busybox sh
# The first process of the guest that run.sh boots.
/bin/busybox --install -s /bin
printf '\nThe guest has started\n'
trap 'poweroff -f' EXIT
set -e
while read -r module; do insmod "/modules/$module"; done </modules/order
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
ulimit -l unlimited

export PATH=/usr/sbin:/usr/bin:/sbin:/bin
chroot /host sh -ec '
  ip link set lo up
  ip address add 192.0.2.1/24 dev dummy0
  ip link set dummy0 mtu 4200 up
  rdma link add rxe0 type rxe netdev dummy0'

# UCX may use nothing but verbs, so that it cannot take shared memory.
chroot /host env UCX_NET_DEVICES=all UCX_TLS=rc_verbs,ud_verbs \
  TEST_TMPDIR=/dev/shm WEIGHTSYNC_LOG=off bash -c "$(cat /command)"

packets=$(cat /host/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts)
echo "Soft-RoCE has carried $packets packets"
[ "$packets" -gt 0 ]
echo 'The tests have passed over Soft-RoCE'
