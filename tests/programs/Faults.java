import java.io.IOException;
import java.net.ServerSocket;
import java.net.Socket;

/**
 * Echoes one connection, and after each read makes faults that the JVM handles by SIGSEGV: java Faults PORT
 *
 * <p>It prints how many times it has caught both.
 */
public final class Faults {
  private static volatile byte[] nothing;

  private static int recurse(int depth) {
    return recurse(depth + 1) + 1;
  }

  private static int survive() {
    try {
      return -nothing.length;
    } catch (NullPointerException expected) {
      try {
        return -recurse(0);
      } catch (StackOverflowError alsoExpected) {
        return 1;
      }
    }
  }

  public static void main(String[] arguments) throws IOException {
    try (ServerSocket listener = new ServerSocket(Integer.parseInt(arguments[0]));
        Socket socket = listener.accept()) {
      byte[] bytes = new byte[1 << 16];
      int caught = 0;
      for (int count; (count = socket.getInputStream().read(bytes)) > 0; caught += survive()) {
        socket.getOutputStream().write(bytes, 0, count);
      }
      System.out.println(caught);
    }
  }
}
