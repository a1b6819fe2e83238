# A stand-in for the `docker` and `podman` commands, which needs no daemon. Each of a container's commands
# starts it anew, so it is not in Python.
#
# It takes only the options below, which both engines document, and carries out what bubblewrap and nsenter
# can: namespaces, mounts, variables, and an image that is a folder laid over the host's /usr. It enforces no
# limit. Its first argument is the folder of its state.

state=$1 verb=$2
shift 2
PATH=$state/bin:/usr/bin:/bin

fail() {
    echo "$1" >&2
    exit 1
}

# Sets `home` and `first`, the container's first process.
find_container() {
    home=$state/containers/$1 first=
    [ -f "$home/info.json" ] && while read -r key value; do
        [ "$key" = '"child-pid":' ] && first=${value%,}
    done <"$home/info.json"
    [ "$first" ] || fail "Error: No such container: $1"
}

# In `run` and `execute`, the loop replaces the arguments with those of the program that does the work.
run() {
    options= image= interactive= remove=
    for word; do
        shift
        if [ "$image" ]; then
            set -- "$@" "$word"
            continue
        fi
        case $word in
            --name=*) home=$state/containers/${word#*=} ;;
            --entrypoint=*) entrypoint=${word#*=} ;;
            --interactive) interactive=yes ;;
            --rm) remove=yes ;;
            --network=none) set -- "$@" --unshare-net ;;
            --mount=type=bind,source=*,target=*)
                source=${word#*,source=} target=${word#*,target=} bind=--bind
                case $word in *,readonly) bind=--ro-bind ;; esac
                set -- "$@" "$bind" "${source%%,*}" "${target%,readonly}" ;;
            --no-healthcheck | --init=* | --log-driver=* | --network=* | --security-opt=* | --env=*) ;;
            --cap-drop=* | --cap-add=* | --memory=* | --memory-swap=* | --shm-size=*) ;;
            --pids-limit=* | --ulimit=*) ;;
            -*) fail "unknown option $word" ;;
            *) image=$word && set -- "$@" "$entrypoint" && continue ;;
        esac
        options="$options$word
"
    done
    mkdir -p "$home/cgroup" && cp -R "$state/images/$image" "$home/root" || exit
    printf %s "$options" >"$home/options"
    for folder in /usr /bin /lib /lib64 /etc/alternatives; do
        set -- --ro-bind-try "$folder" "$folder" "$@"
    done
    [ "$interactive" ] || exec </dev/null
    env -i PATH="$PATH" bwrap --unshare-user --uid 0 --gid 0 --unshare-pid --as-pid-1 --info-fd 3 \
        --bind "$home/root" / --proc /proc --dev /dev --dir /tmp --ro-bind "$home/cgroup" /sys/fs/cgroup \
        "$@" 3>"$home/info.json"
    status=$?
    [ "$remove" ] && rm -rf "$home"
    exit $status
}

execute() {
    container= interactive= network=
    for word; do
        shift
        case $container:$word in
            :--interactive) interactive=yes ;;
            :--user=*) ;;
            :--env=*) set -- "$@" "${word#*=}" ;;
            :-*) fail "unknown option $word" ;;
            :*) container=$word ;;
            *) set -- "$@" "$word" ;;
        esac
    done
    find_container "$container"
    while read -r option; do
        case $option in
            --network=none) network=-n ;;
            --env=*) set -- "${option#*=}" "$@" ;;
        esac
    done <"$home/options"
    [ "$interactive" ] || exec </dev/null
    exec 3>&2 2>/dev/null  # This shell would say that the command was killed.
    # As with a real engine, the command outlives a client that is killed.
    (exec setsid nsenter -t "$first" --preserve-credentials -U -m -p -r -w $network \
        env -i PATH=/usr/local/bin:/usr/bin:/bin "$@" 2>&3 3>&-)
    exit $?
}

case "$verb $# $1 $2" in
    "run "*) run "$@" ;;
    "exec "*) execute "$@" ;;
    "rm 3 --force --volumes")
        trap 'rm -rf "$home"' EXIT
        find_container "$3"
        kill -9 "$first" ;;
    "image 2 inspect "*) [ -e "$state/images/$2" ] ;;
    "pull 1 "*)
        [ -e "$state/registry/$1" ] || fail "Error: manifest unknown"
        cp -R "$state/registry/$1" "$state/images/$1" ;;
    "info 0 "*) [ ! -e "$state/down" ] || fail "Cannot connect to the daemon" ;;
    *) fail "unknown command $verb $*" ;;
esac
