import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;

/** A selector-driven echo server for one connection: java Echo PORT */
public final class Echo {
  public static void main(String[] arguments) throws IOException {
    InetSocketAddress address = new InetSocketAddress(Integer.parseInt(arguments[0]));
    try (Selector selector = Selector.open();
        ServerSocketChannel listener = ServerSocketChannel.open().bind(address);
        SocketChannel channel = listener.accept()) {
      SelectionKey key = channel.configureBlocking(false).register(selector, SelectionKey.OP_READ);
      ByteBuffer buffer = ByteBuffer.allocateDirect(1 << 16);
      while (true) {
        selector.select();
        selector.selectedKeys().clear();
        if (buffer.position() == 0 && channel.read(buffer) < 0) {
          return;
        }
        channel.write(buffer.flip());
        buffer.compact();
        key.interestOps(buffer.position() == 0 ? SelectionKey.OP_READ : SelectionKey.OP_WRITE);
      }
    }
  }
}
