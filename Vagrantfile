# A Linux machine for people on macOS or Windows:
#
#   vagrant up
#   vagrant ssh -c 'make demo'
#   vagrant ssh -c 'make test'
#
# The checkout is copied to /vagrant; "vagrant rsync" copies it again.
Vagrant.configure("2") do |config|
  # Debian 13, because its packaged Go can fetch the release that go.mod names.
  config.vm.box = "bento/debian-13"
  config.vm.hostname = "egress-guard"
  config.vm.synced_folder ".", "/vagrant", type: "rsync",
    rsync__exclude: ["/bin/", "/dist/"]

  config.vm.provider "virtualbox" do |machine|
    machine.cpus = 2
    machine.memory = 4096
  end

  config.vm.provider "libvirt" do |machine, override|
    override.vm.box = "debian/trixie64"
    machine.cpus = 2
    machine.memory = 4096
  end

  config.vm.provision "shell", privileged: false, inline: <<~SHELL
    set -eu
    # A Windows checkout has no execute bits.
    chmod +x /vagrant/scripts/*.sh
    /vagrant/scripts/install-tools.sh base
    go env -w GOTOOLCHAIN=auto
    grep -qx 'cd /vagrant' ~/.profile || echo 'cd /vagrant' >>~/.profile
  SHELL
end
